"""The page source of a decor job: a single page that repeats endlessly."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from calibration.errors import InputError
from edge.formats.page_sources import PageSource
from engines.decor import model_file
from engines.decor.inspector import check_decor_compatibility
from engines.imaging.raster import Raster
from engines.settings import Sensitivity

if TYPE_CHECKING:
    from calibration.store import Calibration

PREVIEW_PX = 512
PLACEHOLDER_GREY = 200


class DecorPageSource(PageSource):
    """The page is only a preview: the artwork's top-left corner or, without artwork, uniform grey."""

    def __init__(self, path: Path, calibration: "Calibration | None", sensitivity: Sensitivity) -> None:
        decor = model_file.load_decor(path)
        try:
            check_decor_compatibility(decor, calibration, sensitivity)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        pixels = decor.artwork
        if pixels is None:
            pixels = np.full((PREVIEW_PX, PREVIEW_PX, 3), PLACEHOLDER_GREY, np.uint8)
        self.identity = decor.identity
        self._name = path.stem
        self._preview = Raster(pixels[:PREVIEW_PX, :PREVIEW_PX].copy(), decor.metadata.dpi)

    def __len__(self) -> int:
        return 1

    def get_page_name(self, index: int) -> str:
        return self._name

    def read(self, index: int) -> Raster:
        return self._preview

    def close(self) -> None:
        """No file is held open."""
