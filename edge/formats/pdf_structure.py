"""A PDF's object structure, which PDFium does not expose: its pages' resources, spot colours and layers."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import pikepdf
from pikepdf import Array, Dictionary, Object, Stream

from edge.formats.pdf_colours import decode_name, list_colorants
from edge.formats.technical_inks import InkRole, classify_ink, classify_layer
from engines.imaging.warp import Size

MAX_TREE_DEPTH = 1024
# These lead out of a page's graphics, or to nothing that has an ink.
UNSEARCHED_KEYS = frozenset(("/Font", "/Parent", "/PieceInfo", "/Metadata", "/OPI", "/ProcSet", "/Function"))


class PageObjects(NamedTuple):
    dictionary: Object
    # Its own, or inherited.
    resources: Object
    # Whether they contain overprint, or an ink or a layer that does not print.
    needs_rewriting: bool


def _iterate_mask_sizes(objects: Object, visited: set[tuple[int, int]]) -> Iterator[tuple[Size, Size]]:
    """Yield each masked image's size and its mask's, from an XObject dictionary and its forms."""
    for _, item in objects.items():
        if not isinstance(item, Stream) or item.objgen in visited:
            continue
        visited.add(item.objgen)
        if isinstance(mask := item.get("/SMask", item.get("/Mask")), Stream):
            yield (int(item.Width), int(item.Height)), (int(mask.Width), int(mask.Height))
        yield from _iterate_mask_sizes(
            item.get("/Resources", Dictionary()).get("/XObject", Dictionary()), visited
        )


class PdfStructure:
    """`non_printing` holds a recipe's names of spot colours and layers.

    Never add an object to `document`: qpdf would first parse all existing ones.
    """

    def __init__(self, path: Path, non_printing: Collection[str]) -> None:
        # Inheriting the attributes, like `Pdf.pages`, would parse every page of the job.
        self.document = pikepdf.open(path, inherit_page_attributes=False)
        self.non_printing = non_printing
        self._search_results: dict[tuple[int, int], bool] = {}
        self._mask_sizes: dict[tuple[int, int], dict[Size, Size]] = {}

    def close(self) -> None:
        self.document.close()

    def find_page(self, index: int) -> PageObjects:
        owner = node = self.document.Root.Pages
        for _ in range(MAX_TREE_DEPTH):
            if isinstance(node.get("/Resources"), Dictionary):
                owner = node
            if "/Kids" not in node:
                resources = owner.get("/Resources", Dictionary())
                return PageObjects(node, resources, self._search_cached(resources, owner))
            kids = node.Kids
            if len(kids) == node.get("/Count") and "/Kids" not in kids[index]:
                node = kids[index]
                continue
            for node in kids:
                page_count = int(node.get("/Count", 0)) if "/Kids" in node else 1
                if index < page_count:
                    break
                index -= page_count
        raise ValueError("its page tree forms a loop")

    def find_mask_sizes(self, index: int) -> dict[Size, Size]:
        """Return the mask's size for each masked image of a page, by the image's size.

        A scanner's compact PDF has the type's colours in a coarse image, and its shapes in a fine mask.
        """
        page, resources, _ = self.find_page(index)
        objects = resources.get("/XObject", Dictionary())
        # Some writers list the images of all pages in one dictionary.
        key = next(owner.objgen for owner in (objects, resources, page) if owner.is_indirect)
        if key not in self._mask_sizes:
            self._mask_sizes[key] = dict(sorted(_iterate_mask_sizes(objects, set())))
        return self._mask_sizes[key]

    def classify_layer(self, layer: Object | None) -> InkRole:
        """`layer` is an optional content group, or a membership dictionary of several."""
        if not isinstance(layer, Dictionary):
            return InkRole.PRINTING
        if (members := layer.get("/OCGs")) is not None:
            roles = set(map(self.classify_layer, members if isinstance(members, Array) else [members]))
            if InkRole.PRINTING in roles and decode_name(layer.get("/P")) != "AllOn":
                return InkRole.PRINTING
            return next(
                (role for role in (InkRole.DIE, InkRole.TECHNICAL) if role in roles), InkRole.PRINTING
            )
        step = layer.get("/GTS_Metadata", Dictionary())
        step_group, step_type = (decode_name(step.get(f"/GTS_ProcSteps{key}")) for key in ("Group", "Type"))
        return classify_layer(str(layer.get("/Name", "")), step_group, step_type, self.non_printing)

    def _search_value(self, value: object) -> bool:
        if not isinstance(value, (Array, Dictionary, Stream)):
            return False
        return self._search_cached(value, value) if value.is_indirect else self._search_container(value)

    def _search_cached(self, container: Object, owner: Object) -> bool:
        """Search `container` once per indirect object: itself, or else its `owner`."""
        key = (container if container.is_indirect else owner).objgen
        if key not in self._search_results:
            # The provisional result ends a reference cycle.
            self._search_results[key] = False
            self._search_results[key] = self._search_container(container)
        return self._search_results[key]

    def _search_container(self, container: Object) -> bool:
        if isinstance(container, Array):
            if inks := list_colorants(container):
                return any(classify_ink(ink, self.non_printing) is not InkRole.PRINTING for ink in inks)
            return any(map(self._search_value, container))
        entries = dict(container.items())
        if entries.get("/OP") is True or entries.get("/op") is True:
            return True
        if decode_name(entries.get("/Type")) == "OCG":
            return self.classify_layer(container) is not InkRole.PRINTING
        return any(self._search_value(entries[key]) for key in entries.keys() - UNSEARCHED_KEYS)
