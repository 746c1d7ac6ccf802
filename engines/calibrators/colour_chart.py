"""Colour calibration from a printed chart: align it like any sheet, then fit the colour table."""

from dataclasses import replace

import cv2
import numpy as np

from calibration.ciede2000 import compute_delta_e_2000
from calibration.colour_space import GAMMA, WHITE_LEVEL, convert_to_lab
from calibration.colour_table import ChartFit, fit_chart
from calibration.errors import InputError
from calibration.flat_field import is_clipped, raise_for_columns, subsample_lines
from calibration.geometry import check_sensor_shape
from calibration.measurements import Measurement, Plot, create_metric, create_series
from calibration.store import Calibration
from engines.imaging.raster import Raster
from engines.preprocessing.reference import PreparedReference
from engines.registration.aligner import AlignedScan, Aligner
from engines.results import SheetRejectedError
from engines.runtime.manifest import ModelSet
from engines.settings import Handling, Sensitivity

# A sensor column counts as clipped if more than this fraction of its sampled lines is.
MAX_CLIPPED_FRACTION = 0.5


def create_lenient_aligner(engine: ModelSet, calibration: Calibration) -> Aligner:
    """Return an aligner that accepts any framing and orientation, and large errors of scale and placement."""
    handling = Handling(framing="auto", orientation="either", scale_tolerance_percent=10)
    return Aligner(engine, calibration, Sensitivity(placement_mm=20), handling)


def align_calibration_scan(
    aligner: Aligner, page: PreparedReference, scan: Raster, scan_name: str
) -> AlignedScan:
    """Align `scan` to `page`, or raise an `InputError` that names the scan."""
    try:
        return aligner.align(page, scan)
    except (SheetRejectedError, InputError) as error:
        raise InputError(
            f"{scan_name} can't be laid over its artwork: {error}. Scan a whole print of that artwork."
        ) from error


def calibrate_colour(
    engine: ModelSet,
    calibration: Calibration,
    artwork: Raster,
    scan: Raster,
    scan_name: str = "the chart's scan",
) -> tuple[Calibration, ChartFit]:
    """Return `calibration` with a colour table for the colour space of `artwork`, and that table's fit."""
    inks = artwork.pixels
    preview = inks
    if inks.shape[2] == 4:
        # A naive conversion to RGB suffices, because registration uses only lightness.
        preview = ((255 - inks[..., :3]) * (1 - inks[..., 3:] / 255)).astype(np.uint8)
    page = PreparedReference(preview, False, (inks.shape[1], inks.shape[0]), artwork.dpi)
    # A scanner that corrects its own shading, and so has no flat-field, clips white paper on purpose.
    if calibration.flat_field:
        check_sensor_shape(scan.pixels, calibration.flat_field.dark.shape, scan_name)
        clipped = is_clipped(subsample_lines(scan.pixels)).mean(0) > MAX_CLIPPED_FRACTION
        if calibration.flat_field.bad_pixels is not None:
            clipped = clipped & ~calibration.flat_field.bad_pixels
        raise_for_columns(
            clipped, f"{scan_name} is clipped", "Calibrate the flat-field at a shorter exposure"
        )
    aligned = align_calibration_scan(create_lenient_aligner(engine, calibration), page, scan, scan_name)
    inks = np.atleast_3d(cv2.resize(inks, aligned.page.rendered_size, interpolation=cv2.INTER_AREA))
    fit = fit_chart(inks, aligned.scan, aligned.valid_mask, scan_name)
    input_channel_count = fit.table.nodes.ndim - 1
    return replace(calibration, tables={**calibration.tables, input_channel_count: fit.table}), fit


def summarise_colour_fit(fit: ChartFit) -> Measurement:
    """Return the figures and plots of a colour calibration: its held-out errors and the scanned gamut."""
    measured_lab, predicted_lab = (
        convert_to_lab((levels[None] / WHITE_LEVEL) ** GAMMA)[0]
        for levels in (fit.scan_levels, fit.predict_out_of_fold())
    )
    errors = compute_delta_e_2000(measured_lab, predicted_lab)
    lightness, a_star, b_star = measured_lab.T
    error_series = create_series("patches", lightness, errors, joined=False)
    gamut_series = create_series("patches", a_star, b_star, joined=False)
    return Measurement(
        figures={
            "colours": create_metric("Colours on the chart", len(errors), decimals=0),
            "mean": create_metric("ΔE2000 of colours left out of the fit, mean", errors.mean(), decimals=2),
            "high": create_metric("ΔE2000, 95th percentile", np.percentile(errors, 95), decimals=2),
            "paper": create_metric("Lightest patch", lightness.max(), "L*"),
            "black": create_metric("Darkest patch", lightness.min(), "L*"),
        },
        plots=[
            Plot(title="Error of each patch", x_label="L*", y_label="ΔE2000", series=[error_series]),
            Plot(title="The patches, as scanned", x_label="a*", y_label="b*", series=[gamut_series]),
        ],
    )
