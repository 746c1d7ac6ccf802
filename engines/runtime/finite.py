"""The check of an engine's results for NaN, which would be within every limit."""

from collections.abc import Mapping

import numpy as np

from engines.runtime.base import EngineError

DEFAULT_REMEDY = "Install the models again."


def require_finite(outputs: Mapping[str, np.ndarray | float], remedy: str = DEFAULT_REMEDY) -> None:
    """Raise `EngineError` if an output contains NaN or infinity."""
    for name, output in outputs.items():
        if not np.isfinite(output).all():
            raise EngineError(f"the engine's output '{name}' is not finite. {remedy}")
