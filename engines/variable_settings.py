"""A recipe's settings for barcodes and variable fields. Field names are configuration keys."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

VALUE_PLACEHOLDER = "{}"
MAX_FIELD_SIDE_MM = 300
# The lowest numeric grade of each letter, from the highest letter down.
MIN_GRADE_VALUES = {"A": 3.5, "B": 2.5, "C": 1.5, "D": 0.5, "F": 0.0}


class BarcodeSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # The numeric grade. A letter is converted to the lowest value that earns it.
    min_grade: float | None = Field(default=None, gt=0, le=4)
    # Whether a code that declares GS1 data must have valid syntax and check digits.
    gs1: bool = True
    # The reflectance of the flat-field calibration's white target.
    white_percent: float = Field(default=90, ge=50, le=100)

    @field_validator("min_grade", mode="before")
    @classmethod
    def convert_letter(cls, value: object) -> object:
        text = str(value).strip().upper()
        if value is None or text.replace(".", "", 1).isdecimal():
            return value
        if not MIN_GRADE_VALUES.get(text):
            raise ValueError(f"must be A, B, C, D or a number up to 4.0, got {value!r}")
        return MIN_GRADE_VALUES[text]


class VariableField(BaseModel):
    """A rectangle with one line of text or one barcode, in mm from its item's top left corner."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    name: str = Field(min_length=1)
    kind: Literal["text", "barcode"] = "text"
    left_mm: float = Field(ge=0)
    top_mm: float = Field(ge=0)
    width_mm: float = Field(ge=1, le=MAX_FIELD_SIDE_MM)
    height_mm: float = Field(ge=1, le=MAX_FIELD_SIDE_MM)
    # Of the text on the page, in degrees clockwise.
    rotation: Literal[0, 90, 180, 270] = 0
    # The column of the data file that holds the value. None selects `data.column`.
    column: str | None = None
    # The printed text, with `VALUE_PLACEHOLDER` for the value.
    format: str = VALUE_PLACEHOLDER

    @field_validator("format")
    @classmethod
    def check_format(cls, value: str) -> str:
        if value.count(VALUE_PLACEHOLDER) != 1:
            raise ValueError(f'must contain {VALUE_PLACEHOLDER} once, as in "No. {{}}", got {value!r}')
        return value

    def format_value(self, value: str) -> str:
        return self.format.replace(VALUE_PLACEHOLDER, value)


@dataclass(frozen=True)
class PlacedField:
    """`origin_mm` is the (left, top) of the field's item on the page. It `is_blank` if its cell is empty."""

    field: VariableField
    origin_mm: tuple[float, float] = (0.0, 0.0)
    is_blank: bool = False

    @property
    def box_mm(self) -> tuple[float, float, float, float]:
        """Left, top, right and bottom on the page."""
        left, top = self.origin_mm[0] + self.field.left_mm, self.origin_mm[1] + self.field.top_mm
        return left, top, left + self.field.width_mm, top + self.field.height_mm
