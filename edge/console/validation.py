"""Rewrites pydantic's validation errors as messages for the console's users."""

from collections.abc import Mapping, Sequence
from typing import Any

from edge.formats.validation_messages import describe_violation

FIELD_LABELS = {
    "smallest_defect_mm2": "smallest defect",
    "least_contrast_delta_e": "least contrast",
    "left_mm": "left edge",
    "top_mm": "top edge",
    "width_mm": "width",
    "height_mm": "height",
    "treat": "treatment",
    "defects": "marked boxes",
    "since": "start time",
    "until": "end time",
    "copies": "number of copies",
    "piece_barcode": "barcode template",
    "sheets_per_piece": "number of sheets a piece",
}
# The label of one element, for each list field.
ELEMENT_LABELS = {"zones": "zone", "defects": "marked box"}
MAX_REPORTED_ERRORS = 5


def describe_validation_errors(errors: Sequence[Mapping[str, Any]]) -> str:
    """`errors` are those of a `RequestValidationError`. Errors for one field are a union's alternatives."""
    predicates_by_subject: dict[str, list[str]] = {}
    for error in errors:
        if error["type"] == "json_invalid":
            return "The request's body is not valid JSON."
        predicates_by_subject.setdefault(_describe_field(error), []).append(describe_violation(error))
    return " ".join(
        f"{subject[0].upper()}{subject[1:]} {', or '.join(predicates)}."
        for subject, predicates in list(predicates_by_subject.items())[:MAX_REPORTED_ERRORS]
    )


def _describe_field(error: Mapping[str, Any]) -> str:
    """For the location ("body", "zones", 0, "width_mm"), return "the width of zone 1"."""
    if error["type"] == "extra_forbidden":
        return f'"{error["loc"][-1]}"'
    # The location of a union's member ends with its type, such as "constrained-int", which is no field.
    path = [part for part in error["loc"][1:] if isinstance(part, int) or part.isidentifier()]
    labels: list[str] = []
    for index, part in enumerate(path):
        if isinstance(part, str):
            labels.append(f"the {FIELD_LABELS.get(part, part.replace('_', ' '))}")
        elif index and path[index - 1] in ELEMENT_LABELS:
            labels[-1] = f"{ELEMENT_LABELS[str(path[index - 1])]} {part + 1}"
        else:
            labels.append(f"element {part + 1}")
    return " of ".join(reversed(labels)) or "the request's body"
