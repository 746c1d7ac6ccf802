"""Pascal VOC annotations, as LabelImg saves them: one XML file for each scan."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from calibration.errors import InputError

BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")
REMEDY = "Open its scan in LabelImg, and save it again as PascalVOC."


def read_voc(file: Path) -> dict[str, Any]:
    """Return a sheet in truth.json's schema. An object that is marked difficult becomes an ignored region."""
    try:
        root = ElementTree.parse(file).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{file} is not well-formed XML ({error}). {REMEDY}") from None
    if root.tag != "annotation":
        raise InputError(f"{file} holds <{root.tag}>, not a VOC <annotation>. {REMEDY}")

    def read_integer(parent: ElementTree.Element, path: str) -> int:
        text = parent.findtext(path, "").strip()
        try:
            return round(float(text))
        except (ValueError, OverflowError):
            raise InputError(f"{file}: {path} is '{text}', not a number. {REMEDY}") from None

    sheet: dict[str, Any] = {"defects": [], "ignore": []}
    for element in root.findall("object"):
        box = [read_integer(element, f"bndbox/{side}") for side in BOX_TAGS]
        if element.findtext("difficult", "").strip() == "1":
            sheet["ignore"].append(box)
        else:
            sheet["defects"].append({"kind": element.findtext("name", "").strip(), "box": box})
    if root.find("size") is not None:
        size = read_integer(root, "size/width"), read_integer(root, "size/height")
        # LabelImg writes zeros if it could not determine the image size.
        sheet["size"] = size if all(size) else None
    return sheet
