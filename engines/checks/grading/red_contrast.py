"""Limits a coloured code's grade to the contrast that its artwork has in red light.

A scan overstates it: JPEG takes a channel's fine detail from the luma, and a grey scan has only the luma.
"""

from dataclasses import replace

import numpy as np

from calibration.colour_space import LIGHT_OF_LEVEL
from engines.checks.barcode_reference import ReferenceBarcode
from engines.checks.grading.scale import SymbolGrade, convert_to_grade

# By level. In artwork, 255 is the paper.
ARTWORK_LIGHT = LIGHT_OF_LEVEL / LIGHT_OF_LEVEL[255]
# The code's two colours are those of the pixels at these quantiles of grey.
COLOUR_QUANTILES = np.array([0.1, 0.9])
SAMPLE_COUNT = 257
# A code with more of its grey contrast in red is left to the scan, since the press decides how dark it is.
MAX_RED_FRACTION = 0.9


def add_red_contrast(code: ReferenceBarcode, artwork: np.ndarray, grey: np.ndarray) -> ReferenceBarcode:
    """Return `code` with its `max_red_contrast`. `artwork` is the grey or RGB page, and `grey` is 2-D."""
    fractions = np.linspace(-0.5, 0.5, SAMPLE_COUNT)
    along, across = code.sides
    # On a diagonal, since a linear code's rows are alike.
    points = code.corners.mean(0) + np.outer(fractions, along + across)
    columns, rows = points.round().astype(int).clip(0, np.array(grey.shape[::-1]) - 1).T
    indices = grey[rows, columns].argsort()[(COLOUR_QUANTILES * len(rows)).astype(int)]
    pixels = rows[indices], columns[indices]
    grey_contrast = np.ptp(ARTWORK_LIGHT[grey[pixels]])
    red_contrast = float(np.ptp(ARTWORK_LIGHT[artwork[pixels][:, 0]]))
    is_coloured = red_contrast < MAX_RED_FRACTION * grey_contrast
    return replace(code, max_red_contrast=red_contrast) if is_coloured else code


def limit_contrast(grade: SymbolGrade, max_contrast: float) -> SymbolGrade:
    """Return `grade` with a symbol contrast of at most `max_contrast`, from 0 to 1."""
    max_value = float(convert_to_grade("symbol_contrast", max_contrast))
    if max_value >= grade.parameters.get("symbol_contrast", 0):
        return grade
    parameters = grade.parameters | {"symbol_contrast": max_value}
    return replace(grade, value=min(grade.value, max_value), parameters=parameters)
