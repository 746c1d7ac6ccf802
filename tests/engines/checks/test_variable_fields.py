"""Serialised labels, inspected against a static template."""

from dataclasses import replace

import numpy as np
import pytest

from calibration.flat_field import estimate_flat_field
from calibration.store import Calibration
from edge.jobs.layout_plan import LayoutPlan
from edge.jobs.recipe import Recipe
from engines.checks.field_comparison import compare_fields
from engines.imaging.raster import Raster
from engines.inspector import Inspector
from engines.preprocessing.reference import prepare_page
from engines.results import MAX_TEXT_LENGTH, FieldResult
from engines.runtime import open_runtime
from engines.settings import Handling
from engines.variable_settings import VariableField
from simulator.documents import Barcode
from simulator.labels import BARCODE_MM, SERIAL_TEXT_MM, Label, LabelPage, offset_rectangle
from simulator.line import Line
from simulator.pages import Page
from tests.support.label_line import get_rejects

DPI = 300
LABELS = LabelPage(columns=2, rows=3)


def create_field(name, rectangle_mm, **settings):
    return dict(
        zip(("left_mm", "top_mm", "width_mm", "height_mm"), rectangle_mm, strict=True), name=name, **settings
    )


def inspect_template(template, printed, recipe):
    line = Line.draw(3, DPI)
    # Black is printed with one ink, as barcodes are.
    line = replace(line, press=replace(line.press, undercolour_removal=1))
    size_px = printed.size_px
    calibration = Calibration(estimate_flat_field(line.scan_dark(size_px), line.scan_white(size_px)))
    page = LayoutPlan(recipe, None).lay_out_page(Raster(template.artwork, DPI), 0)
    runtime = open_runtime("onnxruntime", threads=1)
    inspector = Inspector(
        runtime, calibration, recipe.sensitivity, Handling(), barcode_settings=recipe.barcodes
    )
    scan = Raster(line.run(printed, np.random.default_rng(0), dusty=False).scan, DPI)
    return inspector.inspect(prepare_page(page, calibration, recipe.sensitivity), scan)


def test_each_label_is_compared_with_its_data_row(tmp_path):
    (tmp_path / "serials.csv").write_text("\n".join(["serial", *LABELS.list_serials(0)]))
    recipe = Recipe(
        layout=LABELS.get_layout_keys(),
        data={"file": tmp_path / "serials.csv"},
        barcodes={"min_grade": "D"},
        fields=[
            create_field("code", (5, 10.5, 38, 10), kind="barcode"),
            create_field("number", SERIAL_TEXT_MM),
        ],
    )
    faults = {
        1: {"printed_text": "SN100008"},
        2: {"printed_text": " "},
        3: {"blots": ((26, 22.5, 2, 2),)},
        4: {"serial": "SN100099", "printed_text": "SN100005"},
        5: {"blots": (BARCODE_MM,)},
    }
    template = LABELS.compose_labels([Label(None)] * LABELS.label_count).rasterise(DPI)
    good, *faulty = inspect_template(template, LABELS.compose_page(0, faults).rasterise(DPI), recipe).items
    assert good.passed and good.barcodes[0].grade in "ABC"
    assert [(field.read, field.expected) for field in good.fields] == [("SN100001", "SN100001")] * 2
    kinds = ["wrong_text", "missing_text", "stray_ink", "wrong_barcode", "undecodable_barcode"]
    for item, kind in zip(faulty, kinds, strict=True):
        assert not item.passed and kind in [defect.kind for defect in item.defects]
    assert (faulty[0].fields[1].read, faulty[0].fields[1].expected) == ("SN100008", "SN100002")


def test_a_long_barcode_is_compared_whole_and_an_empty_cell_requires_a_blank_field(tmp_path):
    labels = LabelPage(columns=2, rows=2)
    serials = [f"{'1' * MAX_TEXT_LENGTH}{index}" for index in range(4)]
    rows = map(",".join, zip(serials, ["", "", "", "LOT 7"], strict=True))
    (tmp_path / "data.csv").write_text("\n".join(["serial,note", *rows]))
    recipe = Recipe(
        layout=labels.get_layout_keys(),
        data={"file": tmp_path / "data.csv"},
        fields=[
            create_field("code", (28, 9.5, 19, 18), kind="barcode"),
            create_field("note", (5, 21, 20, 5), column="note"),
        ],
    )
    template = labels.compose_labels([Label(None)] * 4)
    noted = labels.compose_labels([Label(None)] * 2 + [Label("1", "LOT 7")] * 2)
    barcodes = [
        Barcode(offset_rectangle((29, 10.3, 16.7, 16.7), labels.get_origin_mm(index)), serial, "DataMatrix")
        for index, serial in enumerate([serials[0], serials[0], *serials[2:]])
    ]
    printed = replace(noted, barcodes=tuple(barcodes))
    result = inspect_template(template.rasterise(DPI), printed.rasterise(DPI), recipe)
    assert get_rejects(result) == {1: "barcode", 2: "content"}
    assert [field.read for field in result.items[0].fields] == [serials[0][:MAX_TEXT_LENGTH], ""]


def test_rotated_light_text_is_compared_with_the_pages_barcode():
    labels = LabelPage(columns=1, rows=1)
    document = labels.compose_page(0)
    heading, number = document.runs
    number = replace(number, text="No. SN100001", left_mm=8, baseline_mm=11, colour=heading.colour)
    template, printed = (
        Page(np.ascontiguousarray(np.rot90(replace(document, runs=runs).rasterise(DPI).artwork, -1)), DPI)
        for runs in ((), (number,))
    )
    field = create_field("number", (25.5, 7, 6, 30), rotation=90, format="No. {}")
    result = inspect_template(template, printed, Recipe(fields=[field]))
    assert result.passed
    assert [field.expected for field in result.field_results] == ["No. SN100001"]


@pytest.mark.parametrize(
    ("read", "row", "barcodes", "error"),
    [
        ("SN 1OO", {"serial": "SN100"}, [], None),
        ("SN108", {"serial": "SN100"}, ["SN108"], "field number does not match the data file"),
        ("SN10", {"serial": "SN100"}, [], "field number does not match the data file"),
        ("SN100", None, ["(01)09506000134352(21)SN100"], None),
        ("SN100", None, ["SN1001"], "field number does not match the item's barcodes"),
        ("0 12345 67890 5", None, ["0012345678905"], None),
        ("012345678901", None, ["0012345678901"], "field number does not match the item's barcodes"),
        ("SN100", None, [], "field number has no data row or barcode to match"),
    ],
)
def test_text_comparison(read, row, barcodes, error):
    field = VariableField(**create_field("number", SERIAL_TEXT_MM))
    ((_, actual),) = compare_fields(
        [field], [FieldResult((0, 0, 1, 1), "number", read)], row, "serial", barcodes
    )
    assert actual == error
