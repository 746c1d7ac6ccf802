"""Loads YAML files into pydantic models. Each error names the line, the key and a remedy."""

import difflib
import re
import typing
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from calibration.atomic_write import replace_atomically
from calibration.errors import InputError
from edge.formats.validation_messages import describe_violation

Model = TypeVar("Model", bound=BaseModel)
KeyPath = tuple[str | int, ...]
MAX_FILE_BYTES = 1_000_000
MAX_KEY_COUNT = 50_000
# YAML 1.1 reads 0300 as the octal 192, and 1:30 as the sexagesimal 90.
NON_DECIMAL_NUMBER = re.compile(r"[-+]?0[0-9_]+|.*:.*")
DECIMAL_COMMA_NUMBER = re.compile(r"-?[0-9]+,[0-9]+")
# Appended to a syntax error if the file contains the key.
SYNTAX_HINTS = {
    "\N{NO-BREAK SPACE}": " The file has no-break spaces, as text from a web page does: retype them.",
    "```": " The file has a Markdown code fence: remove the lines with ```.",
    "\t": " The file has tabs: replace them with spaces.",
}


class FrozenModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class _Loader(yaml.SafeLoader):
    """Leaves dates and non-decimal numbers as text, which the model then converts or refuses."""

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        if NON_DECIMAL_NUMBER.fullmatch(node.value):
            return node.value
        return yaml.SafeLoader.yaml_constructors[node.tag](self, node)

    def construct_date(self, node: yaml.ScalarNode) -> str:
        return node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_date)


def load_yaml(path: Path, model: type[Model]) -> Model:
    """Validate the file as `model`. Its paths are made absolute, relative to the file's directory."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        values, key_lines = _parse_yaml(path, data)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check its name and permissions.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "".join(hint for text, hint in SYNTAX_HINTS.items() if text.encode() in data)
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(
            f"{path}{line}: {cause}. Write `key: value`, indent with spaces, "
            f"and close every bracket and quote.{hint}"
        ) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{path}: not readable as YAML ({cause}). Save it as plain UTF-8 text.") from None
    if values is None:
        # A failed save or copy leaves a file empty, and the defaults may be looser than the lost values.
        raise InputError(f"{path}: it has no keys. Save it again, or write `{{}}` in it for the defaults.")
    try:
        parsed = model.model_validate(values)
        errors = list(_iterate_boolean_errors(values, parsed, ()))
    except ValidationError as error:
        errors = error.errors()
    if errors:
        raise InputError("\n".join(_format_error(path, model, key_lines, details) for details in errors))
    return _make_paths_absolute(parsed, path.absolute().parent)


def write_yaml_number(path: Path, model: type[BaseModel], key: str, value: float) -> None:
    """Set a top-level `key` in a valid or absent file, and preserve its comments, layout and encoding."""
    data = path.read_bytes() if path.exists() else b""
    loader = _Loader(data)
    encoding = loader.encoding or "utf-8"
    text = _replace_value(data.decode(encoding), loader.get_single_node(), key, value)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(text.encode(encoding))
        load_yaml(temporary_path, model)


def _replace_value(text: str, root: yaml.Node | None, key: str, value: float) -> str:
    """`root` is the parsed `text`. An absent `key` is added."""
    entry = f"{key}: {value}"
    if not isinstance(root, yaml.MappingNode):
        return f"{entry}\n"
    for key_node, value_node in root.value:
        if key_node.value == key:
            return text[: key_node.start_mark.index] + entry + text[value_node.end_mark.index :]
    if root.flow_style:
        index = text.index("{", root.start_mark.index) + 1
        return text[:index] + entry + (", " if root.value else "") + text[index:]
    newline = "\r\n" if "\r\n" in text else "\n"
    head, tail = text[: root.end_mark.index], text[root.end_mark.index :]
    separator = "" if head.endswith("\n") else newline
    return head + separator + " " * root.start_mark.column + entry + newline + tail


def _parse_yaml(path: Path, data: bytes) -> tuple[Any, dict[KeyPath, int]]:
    """Return the parsed values, and the 1-based line number of each key path."""
    size_error = InputError(f"{path}: it has over 1 MB or {MAX_KEY_COUNT:,} keys. Is it the right file?")
    if len(data) > MAX_FILE_BYTES:
        raise size_error
    loader = _Loader(data)
    root = loader.get_single_node()
    # Count the keys before constructing the document, since aliases can multiply them.
    key_lines = list(islice(_iterate_key_lines(path, root, ()), MAX_KEY_COUNT + 1))
    if len(key_lines) > MAX_KEY_COUNT:
        raise size_error
    return root and loader.construct_document(root), dict(key_lines)


def _iterate_key_lines(
    path: Path, node: yaml.Node | None, parent_keys: KeyPath
) -> Iterator[tuple[KeyPath, int]]:
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield (*parent_keys, index), item.start_mark.line + 1
            yield from _iterate_key_lines(path, item, (*parent_keys, index))
    elif isinstance(node, yaml.MappingNode):
        previous_keys = set()
        for key, value in node.value:
            line = key.start_mark.line + 1
            # PyYAML would silently keep the later value.
            if key.value in previous_keys:
                raise InputError(f"{path}, line {line}: {key.value}: given twice. Remove one of the two.")
            previous_keys.add(key.value)
            yield (*parent_keys, key.value), line
            yield from _iterate_key_lines(path, value, (*parent_keys, key.value))


def _iterate_boolean_errors(value: Any, parsed: Any, keys: KeyPath) -> Iterator[ErrorDetails]:
    """Yield an error for each boolean in `value` that pydantic converted to 1 or 0 in `parsed`."""
    if isinstance(value, bool) and not isinstance(parsed, bool):
        yield ErrorDetails(type="float_type", loc=keys, msg="", input=value)
    elif isinstance(value, dict):
        for key, parsed_item in dict(parsed).items():
            yield from _iterate_boolean_errors(value.get(key), parsed_item, (*keys, key))
    elif isinstance(value, list):
        for index, (item, parsed_item) in enumerate(zip(value, parsed, strict=True)):
            yield from _iterate_boolean_errors(item, parsed_item, (*keys, index))


def _format_error(
    path: Path, model: type[BaseModel], key_lines: dict[KeyPath, int], details: ErrorDetails
) -> str:
    keys: KeyPath = ()
    for part in details["loc"]:
        # Skip the names of union members, which pydantic's locations include but the file does not.
        if (*keys, part) in key_lines:
            keys = (*keys, part)
    location = f"{path}, line {key_lines[keys]}" if keys else str(path)
    if details["type"] == "missing":
        keys = (*keys, details["loc"][-1])
    return ": ".join(filter(None, (location, ".".join(map(str, keys)), _describe_error(model, details))))


def _describe_error(model: type[BaseModel], details: ErrorDetails) -> str:
    kind = details["type"]
    value = details["input"]
    context = details.get("ctx", {})
    if kind == "extra_forbidden":
        name = str(details["loc"][-1])
        field_names = sorted(set(_iterate_field_names(model)))
        if name in field_names:
            return "unknown key at this level. Check its indentation, and the key above it."
        suggestions = difflib.get_close_matches(name, field_names, 1)
        return "unknown key. " + (f"Did you mean {suggestions[0]}?" if suggestions else "Remove it.")
    if kind == "missing":
        return "missing. Add this key."
    if kind == "union_tag_not_found":
        return "has no type. Add the key `type`."
    if kind == "union_tag_invalid":
        return f"unknown type {context['tag']!r}. Use one of {context['expected_tags']}."
    if kind == "value_error":
        return str(context["error"])
    if value is None:
        return "has no value. Give it one, or remove the key."
    if isinstance(value, bool) and kind.startswith(("float_type", "greater_than", "less_than")):
        spellings = "`yes`, `on` or `true`" if value else "`no`, `off` or `false`"
        return f"{spellings} is not a number. Give a number, or remove the key."
    if kind in ("path_type", "string_type"):
        return f"{value} is not text. Put it in quotes."
    if kind in ("model_type", "model_attributes_type", "dict_type"):
        return f"{value!r} is not a set of keys. Write `key: value` pairs, with a space after each colon."
    if kind in ("tuple_type", "list_type"):
        return f"{value!r} is not a list. Put it in square brackets."
    # In a flow mapping, `{edge_mm: 0,5}` parses as `edge_mm: 0` and the key 5.
    if kind == "invalid_key":
        return f"{value} is not a key. Write numbers with a decimal point, and no thousands separator."
    if kind.endswith("_parsing") and DECIMAL_COMMA_NUMBER.fullmatch(value):
        return f"{value!r} has a comma. Write numbers with a decimal point, and no thousands separator."
    if kind == "too_long":
        return f"has {context['actual_length']} elements. Give at most {context['max_length']}."
    return f"{value!r} is invalid. It {describe_violation(details)}."


def _iterate_field_names(annotation: Any) -> Iterator[str]:
    for name, field in getattr(annotation, "model_fields", {}).items():
        yield name
        yield from _iterate_field_names(field.annotation)
    for member in typing.get_args(annotation):
        yield from _iterate_field_names(member)


def _make_paths_absolute(value: Any, directory: Path) -> Any:
    if isinstance(value, Path):
        # Not resolved: a symlink such as /dev/serial/by-id/... must be followed again at each open.
        return directory / value
    if isinstance(value, tuple | list):
        return type(value)(_make_paths_absolute(item, directory) for item in value)
    if isinstance(value, BaseModel):
        return value.model_copy(update={name: _make_paths_absolute(item, directory) for name, item in value})
    return value
