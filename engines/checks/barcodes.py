"""The barcode check: each code must decode to the page's bytes, be valid, and reach the minimum grade."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from engines.checks.barcode_reading import MIN_MODULE_SCAN_PX, read_barcodes
from engines.checks.barcode_reference import ReferenceBarcode
from engines.checks.base import CheckInput, CheckResult, Violation
from engines.checks.grading.scale import UNDECODABLE, SymbolGrade, get_grade_letter
from engines.checks.grading.symbols import compute_required_dpi, find_grading_obstacle, grade_barcodes
from engines.checks.variable_fields import get_page_box, get_working_box, read_barcode_field
from engines.imaging.warp import compute_bounding_box
from engines.results import BarcodeResult, BarcodeStatus, FieldResult

# Without `min_grade`, only this many codes of a sheet are graded, which bounds the time.
MAX_SAMPLED_GRADE_COUNT = 16


@dataclass
class Reading:
    """A code, and what the scan shows of it. `obstacle` is why it can't be graded, or ""."""

    code: ReferenceBarcode
    status: BarcodeStatus
    text: str | None
    obstacle: str = ""
    grade: SymbolGrade | None = None


def describe_fine_barcodes(
    codes: tuple[ReferenceBarcode, ...], scan_scale: float, scan_px_per_mm: float
) -> str:
    """Return a notice if some of `codes` are too fine for a scan of `scan_scale` pixels per page pixel."""
    module_px = min((code.module_px for code in codes), default=np.inf) * scan_scale
    if module_px >= MIN_MODULE_SCAN_PX:
        return ""
    required_dpi = compute_required_dpi(module_px, MIN_MODULE_SCAN_PX, scan_px_per_mm)
    return f"barcodes that are too fine for this scan may be unverified: scan at {required_dpi} dpi or more"


def describe_ungradable_barcodes(
    codes: Sequence[ReferenceBarcode], scan_scale: float, scan_px_per_mm: float
) -> str:
    """Return a notice if `min_grade` would reject one of `codes` because it can't be graded."""
    for code in sorted(codes, key=lambda code: code.module_px):
        if obstacle := find_grading_obstacle(code, scan_scale, scan_px_per_mm):
            return f"a {code.symbology} barcode can't be graded, so `min_grade` rejects it: {obstacle}"
    return ""


def read_page_barcodes(pair: CheckInput) -> list[Reading]:
    codes = [code for code in pair.features.barcodes if code.is_decodable or pair.barcode_settings.gs1]
    if pair.zone_map is not None:
        codes = [code for code in codes if not pair.is_ignored(pair.convert_to_working(code.corners.mean(0)))]
    return [Reading(code, *result) for code, result in zip(codes, read_barcodes(pair, codes), strict=True)]


def add_grades(pair: CheckInput, readings: Sequence[Reading]) -> None:
    """Set the `obstacle` or the `grade` of each of `readings`, in place."""
    gradable = []
    for reading in readings:
        reading.obstacle = (
            find_grading_obstacle(reading.code, pair.scan_scale, pair.scan_px_per_mm)
            if pair.aligned.bilevel_grey_mask is None
            else "a black-and-white scan has no reflectances, so scan in grey or colour"
        )
        if reading.status == "undecodable":
            reading.grade = UNDECODABLE
        elif reading.status == "verified" and not reading.obstacle:
            gradable.append(reading)
    if pair.barcode_settings.min_grade is None and len(gradable) > MAX_SAMPLED_GRADE_COUNT:
        indices = np.linspace(0, len(gradable) - 1, MAX_SAMPLED_GRADE_COUNT).round().astype(int)
        gradable = [gradable[index] for index in indices]
    grades = grade_barcodes(pair, [reading.code for reading in gradable])
    for reading, grade in zip(gradable, grades, strict=True):
        reading.grade = grade


def judge_reading(pair: CheckInput, reading: Reading) -> tuple[BarcodeResult, Violation | None]:
    code, status, grade = reading.code, reading.status, reading.grade
    min_grade = pair.barcode_settings.min_grade
    grade_value = round(grade.value, 1) if grade else None
    value, limit, problem = 1.0, 0.0, ""
    if code.gs1_error and pair.barcode_settings.gs1:
        status, problem = "invalid", f"is not valid GS1: {code.gs1_error}"
    elif status == "wrong":
        problem = "holds other data"
    elif status == "undecodable":
        problem = "does not decode"
    elif min_grade and reading.obstacle:
        status, problem = "ungraded", f"can't be graded: {reading.obstacle}"
    elif min_grade and grade and round(grade.value, 1) < min_grade:
        status, value, limit = "low_grade", round(grade.value, 1), min_grade
        cause = grade.limiting_parameter.replace("_", " ")
        problem = f"has grade {get_grade_letter(value)} ({value}, by {cause}), below `min_grade` {limit}"
    box = compute_bounding_box(np.vstack([code.corners, code.corners + 1]))
    expected, read = code.text, reading.text
    parameters = None
    if grade:
        parameters = {name: round(parameter, 1) for name, parameter in grade.parameters.items()}
        if grade.bar_growth is not None:
            parameters["bar_growth_percent"] = round(100 * grade.bar_growth, 1)
    letter = None if grade_value is None else get_grade_letter(grade_value)
    result = BarcodeResult(box, code.symbology, expected, read, status, letter, grade_value, parameters)
    if not problem:
        return result, None
    working_box = np.tile(pair.page_to_working, 2) * box
    detail = f"a {code.symbology} barcode {problem}"
    return result, Violation(f"{status}_barcode", working_box, value, limit, detail, expected, read)


def summarise_grades(readings: Sequence[Reading]) -> dict[str, float]:
    """Return the sheet's lowest grade and its median bar growth, as measures."""
    grades = [reading.grade for reading in readings if reading.grade]
    measures = {"barcode_grade": min(grade.value for grade in grades)} if grades else {}
    if growths := [grade.bar_growth for grade in grades if grade.bar_growth is not None]:
        measures["bar_growth_percent"] = 100 * median(growths)
    return measures


def check_barcodes(pair: CheckInput) -> CheckResult:
    readings = read_page_barcodes(pair)
    results = []
    violations = []
    fields = []
    for placed in pair.fields:
        if placed.field.kind != "barcode":
            continue
        box = get_page_box(pair, placed)
        code = read_barcode_field(pair, placed)
        fields.append(FieldResult(box, placed.field.name, code.text if code else None))
        if code:
            readings.append(Reading(code, "verified", code.text))
        else:
            results.append(BarcodeResult(box, "", "", None, "undecodable", get_grade_letter(0), 0.0))
            detail = f"field {placed.field.name} has no barcode that decodes"
            violations.append(Violation("undecodable_barcode", get_working_box(pair, placed), 1, 0, detail))
    add_grades(pair, readings)
    for reading in readings:
        result, violation = judge_reading(pair, reading)
        results.append(result)
        if violation:
            violations.append(violation)
    unverified = tuple(reading.code for reading in readings if reading.status == "unverified")
    notice = describe_fine_barcodes(unverified, pair.scan_scale, pair.scan_px_per_mm)
    notices = (notice,) if notice else ()
    return CheckResult(violations, summarise_grades(readings), notices, tuple(results), tuple(fields))
