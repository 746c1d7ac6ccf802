"""Parses content streams into the operations that decide which inks are painted."""

from itertools import groupby
from typing import Any, NamedTuple, cast

import pikepdf
from pikepdf import Dictionary, Name, Object

from edge.formats.pdf_colours import ColourSpace, decode_name
from edge.formats.pdf_copy import ObjectKey, PageCopy

DEVICE_COLOUR_OPERATORS = {"g": Name.DeviceGray, "rg": Name.DeviceRGB, "k": Name.DeviceCMYK}
STOCK_SPACES = ("DeviceGray", "DeviceRGB", "DeviceCMYK", "Pattern")
# Each path-painting operator's fill operator, and whether it strokes.
PATH_OPERATORS = {
    **{"f": (b"f", False), "F": (b"f", False), "f*": (b"f*", False), "S": (b"", True), "s": (b"", True)},
    **{"B": (b"f", True), "b": (b"f", True), "B*": (b"f*", True), "b*": (b"f*", True)},
}
TEXT_OPERATORS = ("Tj", "TJ", "'", '"')
RESOURCE_CATEGORIES = {"gs": "/ExtGState", "Do": "/XObject", "sh": "/Shading", "Tf": "/Font"}
NAMING_OPERATORS = " ".join((*RESOURCE_CATEGORIES, "cs", "CS", "scn", "SCN"))
INLINE_IMAGE = "INLINE IMAGE"
PARSED_OPERATORS = frozenset((
    *PATH_OPERATORS, *TEXT_OPERATORS, *RESOURCE_CATEGORIES, INLINE_IMAGE,
    *("q", "Q", "Tr", "BMC", "BDC", "EMC"),
    *("cs", "CS", "sc", "SC", "scn", "SCN", "g", "G", "rg", "RG", "k", "K"),
))  # fmt: skip


class Operation(NamedTuple):
    # Empty for a run of instructions that are copied unchanged.
    operator: str
    # The instructions, with the copy's resource names.
    code: bytes = b""
    # The numeric operands.
    values: tuple[float, ...] = ()
    # The source's object that the instruction names, its `ColourSpace`, or a key of `patterns`.
    resource: Any = None


class ContentParser:
    def __init__(self, copy: PageCopy, page_resources: Object) -> None:
        self._copy = copy
        self._page_resources = page_resources
        self._operations: dict[tuple[int, int], list[Operation]] = {}
        self._spaces: dict[ObjectKey, ColourSpace] = {}
        self.patterns: dict[ObjectKey, Object] = {}

    def parse_content(self, owner: Object, resources: Object) -> list[Operation]:
        """`owner` is a page, a form or a tiling pattern. Instructions that lack a resource are dropped."""
        if owner.objgen not in self._operations:
            operations: list[Operation] = []
            instructions = pikepdf.parse_content_stream(owner)
            for is_parsed, run in groupby(instructions, lambda item: str(item.operator) in PARSED_OPERATORS):
                if is_parsed:
                    operations += filter(None, (self._parse_instruction(item, resources) for item in run))
                else:
                    operations.append(Operation("", pikepdf.unparse_content_stream(list(run))))
            self._operations[owner.objgen] = operations
        return self._operations[owner.objgen]

    def get_space(self, definition: Object | None, resources: Object) -> ColourSpace | None:
        """`definition` is a colour space, or the name of one in `resources`."""
        if isinstance(definition, Name) and decode_name(definition) not in STOCK_SPACES:
            definition = self._find_resource(resources, "/ColorSpace", definition)
        if definition is None:
            return None
        key = self._copy.get_key(definition)
        if key not in self._spaces:
            self._spaces[key] = ColourSpace.parse(definition, self._copy.structure.non_printing)
        return self._spaces[key]

    def _find_resource(self, resources: Object, category: str, name: object) -> Object | None:
        """As in PDFium, a form that lacks a whole `category` uses the page's."""
        entries = resources.get(category, self._page_resources.get(category))
        return entries.get(name) if isinstance(entries, Dictionary) and isinstance(name, Name) else None

    def _copy_resource(self, resource: Object, resources: Object) -> Object:
        """A Type 3 font with no resources of its own names those of the content, which the copy renames."""
        copied = self._copy.copy_object(resource)
        if "/CharProcs" in copied and "/Resources" not in copied:
            glyphs = (glyph for _, glyph in resource.CharProcs.items())
            # The page's resources may be those of the whole job, so they are copied only if needed.
            is_needed = any(pikepdf.parse_content_stream(glyph, NAMING_OPERATORS) for glyph in glyphs)
            copied.Resources = self._copy.copy_object(resources) if is_needed else Dictionary()
        return copied

    def _parse_instruction(self, instruction: Any, resources: Object) -> Operation | None:
        operator = str(instruction.operator)
        if operator in PATH_OPERATORS or operator in ("q", "Q", "EMC"):
            return Operation(operator, operator.encode())
        if operator in (*TEXT_OPERATORS, "BMC"):
            return Operation(operator, pikepdf.unparse_content_stream([instruction]))
        if operator == INLINE_IMAGE:
            return Operation("Do", resource=self._convert_inline_image(instruction.iimage, resources))
        operands = list(instruction.operands)
        values = tuple(float(operand) for operand in operands if not isinstance(operand, Object))
        if not operands:
            return None
        if operator in RESOURCE_CATEGORIES:
            category = RESOURCE_CATEGORIES[operator]
            if (resource := self._find_resource(resources, category, operands[0])) is None:
                return None
            if operator in ("Do", "sh"):
                return Operation(operator, resource=resource)
            name = self._copy.add_resource(category, self._copy_resource(resource, resources))
            return Operation(
                operator, b" ".join([name, format_numbers(values), operator.encode()]), (), resource
            )
        if operator == "BDC":
            return self._parse_marked_content(instruction, resources)
        if operator in ("cs", "CS"):
            space = self.get_space(operands[0], resources)
            return Operation(operator, resource=space) if space else None
        if device_space := DEVICE_COLOUR_OPERATORS.get(operator.lower()):
            return Operation(operator, values=values, resource=self.get_space(device_space, resources))
        if (pattern := self._find_resource(resources, "/Pattern", operands[-1])) is None:
            return Operation(operator, values=values)
        key = self._copy.get_key(pattern)
        self.patterns[key] = pattern
        return Operation(operator, values=values, resource=key)

    def _parse_marked_content(self, instruction: Any, resources: Object) -> Operation:
        tag, properties = instruction.operands[0], instruction.operands[-1]
        code = pikepdf.unparse_content_stream([instruction])
        if (named := self._find_resource(resources, "/Properties", properties)) is not None:
            properties = named
            name = self._copy.add_resource("/Properties", self._copy.copy_object(named))
            code = b"%b %b BDC" % (tag.unparse(), name)
        return Operation("BDC", code, resource=properties if decode_name(tag) == "OC" else None)

    def _convert_inline_image(self, image: pikepdf.PdfInlineImage, resources: Object) -> Object:
        """Return an equivalent image XObject in the copy."""
        data = image.unparse().partition(b"\nID\n")[2].removesuffix(b"EI")
        stream = self._copy.create_stream(data, cast("Dictionary", image.obj))
        stream.Subtype = Name.Image
        if space := self.get_space(stream.get("/ColorSpace"), resources):
            stream.ColorSpace = self._copy.copy_object(space.definition)
        return stream


def format_numbers(values: tuple[float, ...]) -> bytes:
    return b" ".join(b"%.6f" % value for value in values)
