"""Describes the constraint that a pydantic error reports, without the library's terms."""

from collections.abc import Mapping
from typing import Any

# By error type, or by its prefix. The placeholders are keys of the error's context.
MESSAGE_TEMPLATES = {
    "missing": "is missing",
    "greater_than": "must be more than {gt}",
    "greater_than_equal": "must be at least {ge}",
    "less_than": "must be less than {lt}",
    "less_than_equal": "must be at most {le}",
    "too_long": "are limited to {max_length}, and {actual_length} were given",
    "string_too_short": "must not be empty",
    "string_too_long": "can have at most {max_length} characters",
    "string_pattern_mismatch": "must match the pattern {pattern}",
    "literal_error": "must be {expected}",
    "enum": "must be {expected}",
    "extra_forbidden": "is not a known key. Check its spelling",
    "finite_number": "must be a finite number",
    "int": "must be a whole number",
    "float": "must be a number",
    "bool": "must be true or false",
    "string": "must be text",
    "tuple": "must be a list",
    "list": "must be a list",
    "path": "must be text",
    "datetime": "must be a date and time, such as 2027-01-31T14:00",
    "model": "must be a JSON object",
    "dict": "must be a JSON object",
    "dataclass": "must be a JSON object",
}
DEFAULT_TEMPLATE = "is not valid"


def describe_violation(error: Mapping[str, Any]) -> str:
    """Return the predicate of a sentence whose subject is the field, such as "must be a number"."""
    context = error.get("ctx", {})
    if error["type"] == "value_error":
        return f"{DEFAULT_TEMPLATE}: {str(context['error']).rstrip('.')}"
    type_prefix = error["type"].partition("_")[0]
    template = MESSAGE_TEMPLATES.get(error["type"]) or MESSAGE_TEMPLATES.get(type_prefix, DEFAULT_TEMPLATE)
    return template.format_map(
        {key: f"{value:g}" if isinstance(value, float) else value for key, value in context.items()}
    )
