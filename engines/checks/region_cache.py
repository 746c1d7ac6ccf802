"""A cache of barcode searches, keyed by the pixels searched: most of a job's pages share their images."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

MAX_ENTRY_COUNT = 32
# A smaller region is searched in a few milliseconds, and many of them would evict the large ones.
MIN_REGION_PX = 200_000

Result = TypeVar("Result")


class RegionCache:
    """Holds the most recently used results. Several threads may share it."""

    def __init__(self) -> None:
        self._results: OrderedDict[object, Any] = OrderedDict()
        self._lock = threading.Lock()

    def get_or_compute(self, search: Callable[[np.ndarray], Result], region: np.ndarray) -> Result:
        """Return `search(region)`, which must depend only on the pixels of `region`, and be immutable."""
        if region.size < MIN_REGION_PX:
            return search(region)
        key = search, region.shape, hashlib.sha256(np.ascontiguousarray(region).data).digest()
        with self._lock:
            if key in self._results:
                self._results.move_to_end(key)
                return self._results[key]
        result = search(region)
        with self._lock:
            self._results[key] = result
            if len(self._results) > MAX_ENTRY_COUNT:
                self._results.popitem(last=False)
        return result

    def clear(self) -> None:
        """Call this before timing a page's preparation, in case the same page was prepared earlier."""
        with self._lock:
            self._results.clear()


REGION_CACHE = RegionCache()
