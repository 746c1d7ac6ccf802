"""Reads a labelled dataset's labels, from truth.json or from VOC XML files."""

import difflib
import json
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, Field, ValidationError, model_validator

from calibration.errors import InputError
from edge.formats.validation_messages import describe_violation
from edge.formats.voc import read_voc
from engines.results import Box

TRUTH_FILENAME = "truth.json"
VOC_DIRECTORIES = ("scans", "annotations")
Model = TypeVar("Model", bound=BaseModel)


def normalise_text(text: str) -> str:
    """macOS stores accents as separate code points (NFD), and other systems as NFC."""
    return unicodedata.normalize("NFC", text)


def normalise_kind(kind: str) -> str:
    """Spellings that look the same must not become separate classes."""
    if not kind.strip():
        raise ValueError("a class name must not be empty")
    return normalise_text(kind.strip())


def validate_box(box: Box) -> Box:
    if box[0] >= box[2] or box[1] >= box[3]:
        raise ValueError(
            f"a box is [left, top, right, bottom], with a positive width and height, got {list(box)}"
        )
    return box


LabelledBox = Annotated[Box, AfterValidator(validate_box)]


class LabelModel(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _reject_misspelt_keys(cls, values: Any) -> Any:
        """Unknown keys are allowed as notes, but `defect` for `defects` would label a faulty sheet good."""
        for key in values.keys() - cls.model_fields.keys() if isinstance(values, dict) else ():
            if matches := difflib.get_close_matches(key.strip().lower(), cls.model_fields, 1, 0.8):
                raise ValueError(f"{key!r} is an unknown key. Rename it to {matches[0]!r}, or remove it")
        return values


class LabelledDefect(LabelModel):
    kind: Annotated[str, AfterValidator(normalise_kind)] = "defect"
    box: LabelledBox


class LabelledSheet(LabelModel):
    """`size` is the (width, height) in pixels of the image that the boxes were drawn on, if known."""

    defects: list[LabelledDefect] = []
    ignore: list[LabelledBox] = []
    verdict: Literal["pass", "reject"] | None = None
    size: tuple[int, int] | None = None


class GroundTruth(LabelModel):
    dpi: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    sheets: dict[str, LabelledSheet]


def read_ground_truth(directory: Path, scan_names: Sequence[str]) -> GroundTruth:
    """The result's `sheets` has exactly the keys `scan_names`."""
    normalised_names = set(map(normalise_text, scan_names))
    if (truth_file := directory / TRUTH_FILENAME).exists():
        truth = _validate_labels(truth_file, GroundTruth, _read_json(truth_file))
    else:
        # LabelImg saves no file for an image without boxes, so a scan without an XML file is a good sheet.
        good_sheets = {name: LabelledSheet() for name in normalised_names}
        truth = GroundTruth(sheets=good_sheets | _read_voc_labels(directory))
    if unmatched := sorted(normalised_names ^ truth.sheets.keys()):
        raise InputError(
            f"{directory}: the labels and scans/ don't both have {', '.join(unmatched[:5])}. "
            "Label every scan, and no others."
        )
    truth.sheets = {name: truth.sheets[normalise_text(name)] for name in scan_names}
    return truth


def _read_json(file: Path) -> Any:
    def create_object(entries: list[tuple[str, Any]]) -> dict[str, Any]:
        values = {}
        for key, value in entries:
            # The json module would silently keep the later value.
            if normalise_text(key) in values:
                raise InputError(f"{file}: the key {key!r} is given twice. Merge the two entries.")
            values[normalise_text(key)] = value
        return values

    try:
        return json.loads(file.read_bytes(), object_pairs_hook=create_object)
    except json.JSONDecodeError as error:
        found = repr(error.doc[error.pos :][:20]) if error.doc[error.pos :] else "the end of the file"
        raise InputError(
            f"{file}, line {error.lineno}, column {error.colno}: not valid JSON at {found}: {error.msg}. "
            "Write one JSON object, without comments, trailing commas or code fences."
        ) from None
    except (OSError, UnicodeError, RecursionError) as error:
        raise InputError(f"{file} can't be read ({error}). Save it again, as JSON in UTF-8.") from None


def _read_voc_labels(directory: Path) -> dict[str, LabelledSheet]:
    sheets = {}
    for file in sorted(directory.glob("*/*.[xX][mM][lL]")):
        if file.parent.name.lower() in VOC_DIRECTORIES and not file.name.startswith("."):
            if (name := normalise_text(file.stem)) in sheets:
                raise InputError(f"{file}: another XML file labels the same scan. Keep one of the two.")
            sheets[name] = _validate_labels(file, LabelledSheet, read_voc(file))
    if not sheets:
        raise InputError(
            f"{directory} has no {TRUTH_FILENAME}, and no VOC XML in scans/ or annotations/. "
            "Name a labelled directory."
        )
    return sheets


def _validate_labels(file: Path, model: type[Model], values: Any) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        details = error.errors()[0]
        location = ".".join(map(str, details["loc"])) or "the top level"
        value = "" if isinstance(details["input"], dict | list) else f", got {details['input']!r}"
        raise InputError(
            f"{file}: {location} {describe_violation(details)}{value}. docs/own-data.md gives the format."
        ) from None
