"""Measurement of the normal variation of paper and ink, on sheets that are known to be good."""

from collections.abc import Iterable

import numpy as np

from calibration.errors import InputError
from calibration.measurements import Measurement, Plot, create_metric, create_series
from calibration.store import Calibration
from calibration.variation import (
    DELTA_E_RANGE,
    INK_PERCENT_RANGE,
    MIN_SHEET_COUNT,
    Variation,
    estimate_variation,
)
from engines.calibrators.colour_chart import align_calibration_scan, create_lenient_aligner
from engines.checks.colour_cells import measure_cells
from engines.checks.sheet_colour import find_sheet_fault, measure_sheet_colour
from engines.imaging.raster import Raster
from engines.preprocessing.reference import render_page
from engines.runtime.manifest import ModelSet
from engines.settings import Sensitivity

WIDEST_VARIATION = Variation(DELTA_E_RANGE[1], INK_PERCENT_RANGE[0])
# The label and unit of each measure that is reported.
MEASURE_LABELS = {
    "lamp_percent": ("Paper's brightness", "% of the chart's"),
    "colour_delta_e": ("Worst colour's shift", "ΔE76"),
    "ink_percent": ("Ink in type", "%"),
}


def measure_variation(
    engine: ModelSet, calibration: Calibration, sheets: Iterable[tuple[Raster, Raster, str]]
) -> tuple[Variation, Measurement]:
    """Return the colour limits and their report. Each of `sheets` is (page, raw scan, the scan's name)."""
    aligner = create_lenient_aligner(engine, calibration)
    sheet_measures = []
    for page, scan, scan_name in sheets:
        prepared = render_page(page, calibration, Sensitivity())
        if not prepared.calibrated:
            raise InputError(
                f"the calibration has no colour table for the page of {scan_name}. "
                "Run `sheetgate calibrate colour` first."
            )
        aligned = align_calibration_scan(aligner, prepared, scan, scan_name)
        measures = measure_sheet_colour(measure_cells(aligned), WIDEST_VARIATION)
        if faults := find_sheet_fault(measures, WIDEST_VARIATION, prepared.size):
            raise InputError(f"{scan_name} is no good sheet of this paper: {faults[0].detail}.")
        sheet_measures.append(measures)
    values_by_key = {
        key: [measures[key] for measures in sheet_measures if key in measures] for key in MEASURE_LABELS
    }
    colour_shifts = values_by_key["colour_delta_e"]
    if len(colour_shifts) < MIN_SHEET_COUNT:
        raise InputError(
            f"only {len(colour_shifts)} good sheets had uniform colour areas to measure. "
            f"Give at least {MIN_SHEET_COUNT}, and preferably 20 sampled throughout a run."
        )
    variation = estimate_variation(colour_shifts, values_by_key["ink_percent"])
    reading = Measurement(figures={"sheets": create_metric("Good sheets", len(sheet_measures), decimals=0)})
    for key, (label, unit) in MEASURE_LABELS.items():
        values = np.array(values_by_key[key])
        if len(values):
            reading.figures[key] = create_metric(f"{label}, mean", values.mean(), unit)
            reading.figures[f"{key}_spread"] = create_metric(
                f"{label}, standard deviation", values.std(), unit
            )
            points = create_series(label, np.arange(len(values)) + 1, values, joined=False)
            reading.plots.append(Plot(title=label, x_label="sheet", y_label=unit, series=[points]))
    reading.figures["most_delta_e"] = create_metric(
        "A sheet is rejected for a shift over", variation.max_delta_e, "ΔE76"
    )
    reading.figures["least_ink"] = create_metric("or for type with ink under", variation.min_ink_percent, "%")
    return variation, reading
