"""JSON encoding, and the OpenAPI schemas of the journal's records."""

import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from engines.results import BarcodeResult, Defect


def encode_json(content: Any) -> bytes:
    """Encode as ASCII JSON, so that a file name that is not UTF-8 is escaped."""
    return json.dumps(content, separators=(",", ":"), default=_convert_for_json).encode()


def _convert_for_json(value: object) -> object:
    return vars(value) if hasattr(value, "__dict__") else str(value)


class SheetRecord(BaseModel):
    """A line of `sheetgate report --json`. Further keys are listed in docs/verdicts.md."""

    model_config = ConfigDict(extra="allow")

    number: int
    sheet: str
    time: str
    verdict: Literal["pass", "reject"]
    reason: str
    score: float
    defects: list[Defect]
    detail: str
    measures: dict[str, float | None]
    outcome: str
    job: int | None
    page: int | None = None
    barcodes: list[str] = []
    barcode_results: list[BarcodeResult] = []
    near_misses: list[Defect] = []


class SheetDetails(SheetRecord):
    """`limits` is the sensitivity that the sheet was inspected with, or null if it was not inspected."""

    limits: dict[str, Any] | None
    pictures: list[str]
    mark: dict[str, Any] | None
    previous: int | None
    next: int | None


class JobName(BaseModel):
    id: int
    references: str
    state: str
    pages: int | None


class JobRecord(JobName):
    """A line of `sheetgate job list --json`."""

    copies: int | Literal["endless"]
    side: str | None
    sheets_per_copy: int | None
    pieces: int | None
    to_pull: int
    sheets: int
    rejected: int
    delivered: int
    to_reprint: int
    sheets_per_min: float | None
    top_speed_mm_s: float | None
    problem: str | None
    sha256: str | None = None


class AuditEntry(BaseModel):
    id: int
    time: str
    who: str
    supervisor: str | None
    job: int | None
    subject: str
    text: str


class Event(BaseModel):
    id: int
    time: str
    kind: str
    text: str
