"""Inspection results, and every reason for which a sheet is diverted. Field names are JSON keys."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from enum import Enum
from typing import Any, Literal, TypeVar

MAX_DEFECTS = 100
MAX_TEXT_LENGTH = 200
Box = tuple[int, int, int, int]
BarcodeStatus = Literal["verified", "wrong", "undecodable", "unverified", "low_grade", "ungraded", "invalid"]


class Reason(str, Enum):
    """docs/faults.md explains each."""

    OK = "ok"
    # Found by inspection.
    DEFECT = "defect"
    WRONG_PAGE = "wrong_page"
    COLOUR = "colour"
    REGISTER = "register"
    BARCODE = "barcode"
    TEXT = "text"
    CONTENT = "content"
    MISPLACED = "misplaced"
    TURNED = "turned"
    WRONG_SIZE = "wrong_size"
    DISTORTED = "distorted"
    INCOMPLETE = "incomplete"
    NO_SHEET = "no_sheet"
    SCANNER_DIRTY = "scanner_dirty"
    # The sheet could not be inspected.
    UNREADABLE = "unreadable"
    NO_PAGE = "no_page"
    ENGINE_FAULT = "engine_fault"
    # Found by the daemon.
    LATE = "late"
    NO_SCAN = "no_scan"
    DUPLICATE = "duplicate"
    BROKEN_PIECE = "broken_piece"
    CROWDED = "crowded"
    BELT_SPEED = "belt_speed"
    INTERRUPTED = "interrupted"
    GATE_FAULT = "gate_fault"
    JOURNAL_FAULT = "journal_fault"


@dataclass(frozen=True)
class Defect:
    """`box` is half-open, in the page's pixels. Sizes in mm are None where no resolution is known."""

    box: Box
    kind: str
    score: float
    size_mm: tuple[float, float] | None = None
    area_mm2: float | None = None
    contrast_delta_e: float | None = None
    scan_box: Box | None = None
    # From a plant's own models: the probability of each plausible class.
    kind_chances: dict[str, float] | None = None
    # Where the models have a verifier: the logit before it, which decides whether it runs.
    detector_logit: float | None = None
    # From a deterministic check: its name, the measured value and the limit that this violates.
    check: str | None = None
    value: float | None = None
    limit: float | None = None
    # The page's text or barcode content, where it is known, and what a barcode held instead.
    expected: str | None = None
    read: str | None = None
    # On a web, set by the daemon: `from_m`, `to_m`, `left_mm` and `right_mm`.
    on_roll: dict[str, float] | None = None


@dataclass(frozen=True)
class BarcodeResult:
    """One of the page's barcodes. `read` is None if it did not decode in the scan."""

    box: Box
    symbology: str
    expected: str
    read: str | None
    status: BarcodeStatus
    # The overall print quality grade, as a letter and from 0 to 4, and the parameters that determine it.
    grade: str | None = None
    grade_value: float | None = None
    parameters: dict[str, float] | None = None


@dataclass(frozen=True)
class FieldResult:
    """One of the recipe's variable fields. `read` is None if it was not readable in the scan."""

    box: Box
    name: str
    read: str | None
    expected: str | None = None


TextResult = TypeVar("TextResult", Defect, BarcodeResult, FieldResult)


def truncate_texts(result: TextResult) -> TextResult:
    """Limit `expected` and `read` to `MAX_TEXT_LENGTH`, for the record. Compare them first."""
    texts = {"expected": result.expected, "read": result.read}
    changes: dict[str, Any] = {name: text[:MAX_TEXT_LENGTH] for name, text in texts.items() if text}
    return replace(result, **changes)


@dataclass(frozen=True)
class PatchResult:
    """A colour patch of one layout item: its measured CIELAB, and its distance from the target."""

    name: str
    lab: tuple[float, float, float]
    delta_e2000: float
    limit: float


@dataclass(frozen=True)
class LayoutItemResult:
    """One label or ticket of a sheet. `row` and `column` count from 1. `box` is in the page's pixels."""

    row: int
    column: int
    box: Box
    reason: Reason
    detail: str = ""
    # The expected serial number, and the one that the scan holds.
    serial: str | None = None
    read_serial: str | None = None
    # Its index among the rows of the recipe's `data`.
    data_index: int | None = None
    # Its strongest defects, clipped to `box`.
    defects: tuple[Defect, ...] = ()
    barcodes: tuple[BarcodeResult, ...] = ()
    fields: tuple[FieldResult, ...] = ()
    patches: tuple[PatchResult, ...] = ()
    # On a web, set by the daemon: `from_m`, `to_m`, `left_mm` and `right_mm`.
    on_roll: dict[str, float] | None = None

    @property
    def passed(self) -> bool:
        return self.reason is Reason.OK

    def to_json_dict(self) -> dict[str, Any]:
        verdict = "pass" if self.passed else "reject"
        position = {"row": self.row, "column": self.column}
        return {**position, "verdict": verdict, **asdict(self), "reason": self.reason.value}


@dataclass(frozen=True)
class InspectionResult:
    """`score` is finite, runs from 0 to 1 and is higher for a sheet that is more likely faulty."""

    reason: Reason
    score: float = 1.0
    defects: tuple[Defect, ...] = ()
    detail: str = ""
    measures: dict[str, float] = field(default_factory=dict)
    notices: tuple[str, ...] = ()
    barcode_results: tuple[BarcodeResult, ...] = ()
    field_results: tuple[FieldResult, ...] = ()
    # In reading order. Empty without a layout. The sheet passes only if all of them do.
    items: tuple[LayoutItemResult, ...] = ()

    @property
    def passed(self) -> bool:
        return self.reason is Reason.OK

    def to_json_dict(self, sheet: str) -> dict[str, Any]:
        """Return the record that `inspect --json` and `report --json` print."""
        verdict = "pass" if self.passed else "reject"
        values = asdict(replace(self, items=()))
        del values["items"]
        if self.items:
            values["items"] = [item.to_json_dict() for item in self.items]
        return {"sheet": sheet, "verdict": verdict, **values, "reason": self.reason.value}

    def reject_sheet(self, reason: Reason, detail: str) -> "InspectionResult":
        """Return a copy in which the sheet, and each layout item that passed, is rejected for `reason`."""
        items = tuple(replace(item, reason=reason) if item.passed else item for item in self.items)
        return replace(self, reason=reason, detail=detail, items=items)

    def reject_duplicates(self, is_duplicate: Callable[[LayoutItemResult], bool]) -> "InspectionResult":
        """Return a copy in which each passed item that `is_duplicate` is rejected, and so is its sheet."""
        detail = "its serial number has passed on an earlier sheet"
        items = tuple(
            replace(item, reason=Reason.DUPLICATE, detail=detail)
            if item.passed and is_duplicate(item)
            else item
            for item in self.items
        )
        if self.passed and items != self.items:
            return replace(self, reason=Reason.DUPLICATE, score=1.0, items=items)
        return replace(self, items=items)


class SheetRejectedError(Exception):
    """The sheet is rejected before its print is compared with the page."""

    def __init__(self, reason: Reason, detail: str):
        super().__init__(detail)
        self.reason = reason
