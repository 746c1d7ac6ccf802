"""What was found on one layout item, and the comparison of its readings with its data row."""

from dataclasses import dataclass, field, replace

from engines.checks.field_comparison import compare_fields, matches_barcode
from engines.checks.serials import RETAIL_PREFIXES
from engines.checks.suite import Finding
from engines.imaging.page_layout import LayoutItem
from engines.results import BarcodeResult, Box, Defect, FieldResult, Reason, truncate_texts


@dataclass
class ItemEvidence:
    """What the detector and the checks found on one layout item."""

    item: LayoutItem
    detections: list[Defect] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    barcodes: list[BarcodeResult] = field(default_factory=list)
    fields: list[FieldResult] = field(default_factory=list)
    read_serial: str | None = None


def get_item_box(item: LayoutItem) -> Box:
    left, top, right, bottom = map(round, item.box)
    return left, top, right, bottom


def contains_centre(box: Box, inner: Box) -> bool:
    return 2 * box[0] <= inner[0] + inner[2] <= 2 * box[2] and 2 * box[1] <= inner[1] + inner[3] <= 2 * box[3]


def compare_with_data(evidence: ItemEvidence, serial_column: str | None) -> list[Finding]:
    """Return the item's differences from its data row, and complete the readings in `evidence`."""
    item = evidence.item
    texts = [code.read for code in evidence.barcodes if code.read]
    comparisons = compare_fields(item.fields, evidence.fields, item.cells, serial_column, texts)
    evidence.fields = [result for result, _ in comparisons]
    fields_by_name = {field.name: field for field in item.fields}
    findings = []
    # Those that are compared with the serial number, each with whether it matches.
    readings = []
    for result, error in comparisons:
        field = fields_by_name[result.name]
        reason = Reason.BARCODE if field.kind == "barcode" else Reason.TEXT
        if item.cells and field.column in (None, serial_column):
            readings.append((result.read, bool(result.read and not error)))
        if error:
            findings.append(describe_mismatch(reason, result.box, error, result.expected, result.read))
        for index, code in enumerate(evidence.barcodes):
            if field.kind == "barcode" and contains_centre(result.box, code.box):
                status = "wrong" if error else code.status
                evidence.barcodes[index] = replace(code, expected=result.expected or "", status=status)
    if item.serial is not None:
        readings = [
            (code.read, code.read is not None and matches_barcode(item.serial, code.read))
            for code in evidence.barcodes
            if matches_barcode(item.serial, code.expected)
        ] + readings
    if readings:
        text, is_match = readings[0]
        evidence.read_serial = item.serial if is_match else text
    if not serial_column and item.serial is None:
        # A template without a data file: its serial number is whatever its first barcode field holds.
        codes = (result for result in evidence.fields if fields_by_name[result.name].kind == "barcode")
        evidence.read_serial = next((code.read for code in codes), None)
        evidence.item = replace(item, serial=evidence.read_serial)
    if serial_column and not findings and (detail := describe_unverified_serial(evidence, readings)):
        is_reported = any(finding.reason in (Reason.BARCODE, Reason.TEXT) for finding in evidence.findings)
        if not is_reported:
            findings.append(describe_mismatch(Reason.BARCODE, get_item_box(item), detail, item.serial, None))
    return findings


def describe_unverified_serial(evidence: ItemEvidence, readings: list[tuple[str | None, bool]]) -> str:
    """Return "" if the item of a job with a data file shows its serial number, or needs none."""
    if evidence.item.data_index is None:
        is_serialised = evidence.fields or any(
            not code.symbology.startswith(RETAIL_PREFIXES) for code in evidence.barcodes
        )
        return "the data file has no row for this item" if is_serialised else ""
    if not readings:
        return "no barcode of the item holds its serial number: check the data file, or mark it in `fields`"
    if all(is_match for _, is_match in readings):
        return ""
    return "the serial number could not be verified: raise the scan's dpi, or enlarge its barcode"


def describe_mismatch(
    reason: Reason, box: Box, detail: str, expected: str | None, read: str | None
) -> Finding:
    kind = f"wrong_{reason.value}"
    defect = Defect(box, kind, 1.0, check=reason.value, value=1, limit=0, expected=expected, read=read)
    return Finding(reason, detail, truncate_texts(defect))
