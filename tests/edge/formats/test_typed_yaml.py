"""Recipes, job tickets and sensitivity files, as people type and save them."""

import pytest

from calibration.errors import InputError
from edge.config import load_config
from edge.formats.typed_yaml import load_yaml, write_yaml_number
from edge.jobs.recipe import Recipe
from edge.jobs.spec import JobSpec, find_recipe
from engines.settings import Sensitivity


@pytest.fixture
def path(tmp_path):
    return tmp_path / "typed.yaml"


def test_zero_padded_numbers_are_decimal_and_dates_are_text(path):
    path.write_text("references: 2027-03-01\ncopies: 0100\ndpi: 0300\nsheets_per_piece: 0x10\nrecipe: 007\n")
    spec = load_yaml(path, JobSpec)
    assert (spec.copies, spec.dpi, spec.sheets_per_piece) == (100, 300, 16)
    assert (spec.references.name, spec.recipe) == ("2027-03-01", "007")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scale_tolerance_percent: 0:05", "'0:05' is invalid. It must be a number"),
        ("scale_tolerance_percent: 1:30.5", "'1:30.5' is invalid. It must be a number"),
        ("scale_tolerance_percent: 1,5", "'1,5' has a comma. Write numbers with a decimal point"),
        ("scale_tolerance_percent: yes", "percent: `yes`, `on` or `true` is not a number"),
        ("scale_tolerance_percent: no", "percent: `no`, `off` or `false` is not a number"),
        ("layout: {columns: on}", "layout.columns: `yes`, `on` or `true` is not a number"),
        ("layout: {edge_mm: off}", "layout.edge_mm: `no`, `off` or `false` is not a number"),
        ("layout: {origin_mm: [1, true], pitch_mm: [9, 9], size_mm: [8, 8]}", "origin_mm.1: `yes`"),
        ("patches: [{name: a, left_mm: no, top_mm: 1, width_mm: 5, height_mm: 5}]", "0.left_mm: `no`"),
        ("layout: {edge_mm: 0,5}", "5 is not a key. Write numbers with a decimal point"),
        ("layout: {origin_mm: [3,5, 1,5]}", "origin_mm: has 4 elements. Give at most 2"),
        ("non_printing: Tool 7", "'Tool 7' is not a list. Put it in square brackets"),
        ("layout:\ncolumns: 3", "columns: unknown key at this level. Check its indentation"),
        ("orientation:", "orientation: has no value"),
        ("orientation: UPRIGHT", "'UPRIGHT' is invalid. It must be 'upright', "),
        ("```yaml\nside: both\n```", "code fence"),
        ("side: both\t# duplex", "has tabs"),
        ("{}\n---\nside: both", "expected a single document"),
    ],
)
def test_errors_name_the_line_cause_and_remedy(path, text, message):
    path.write_text(text)
    with pytest.raises(InputError, match=rf"typed\.yaml, line \d: .*{message}"):
        load_yaml(path, Recipe)


def test_booleans_are_accepted_only_where_the_type_allows_them(path):
    text = """
state_dir: state
watch_only: yes
scanner: {type: sane, device: test, source: ADF, dpi: 100, options: {swcrop: no}}
gate: {type: tagged, port: gate, deadline_ms: 2000, stop_bits: 1}
"""
    path.write_text(text)
    config = load_config(path)
    assert config.watch_only is True
    assert config.scanner.options["swcrop"] is False
    for entry, boolean_entry in (("ms: 2000", "ms: yes"), ("bits: 1", "bits: yes")):
        path.write_text(text.replace(entry, boolean_entry))
        with pytest.raises(InputError, match=r"line 5: gate\.\w+: .*(not a number|must be 1 or 2)"):
            load_config(path)


def test_a_recipe_with_an_upper_case_extension_is_found(tmp_path):
    (tmp_path / "gloss.YAML").write_text("side: both")
    assert find_recipe(JobSpec(references=tmp_path, recipe="gloss"), tmp_path).side == "both"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("# Für\r\nthreshold: 0.9  # old\r\n", "# Für\r\nthreshold: 0.5  # old\r\n"),
        ("# Für\r\nplacement_mm: 3 # mm", "# Für\r\nplacement_mm: 3 # mm\r\nthreshold: 0.5\r\n"),
        ('"threshold":\n  0.9\n', "threshold: 0.5\n"),
        ("threshold:\nplacement_mm: 3\n", "threshold: 0.5\nplacement_mm: 3\n"),
        ("---\n  placement_mm: 3\n...\n", "---\n  placement_mm: 3\n  threshold: 0.5\n...\n"),
        ("{}", "{threshold: 0.5}"),
        ("{placement_mm: 3}", "{threshold: 0.5, placement_mm: 3}"),
    ],
)
def test_writing_a_number_preserves_the_rest_of_the_file(path, encoding, text, expected_text):
    path.write_bytes(text.encode(encoding))
    write_yaml_number(path, Sensitivity, "threshold", 0.5)
    assert path.read_bytes() == expected_text.encode(encoding)


def test_writing_a_number_creates_an_absent_file(path):
    write_yaml_number(path, Sensitivity, "threshold", 0.5)
    assert path.read_text() == "threshold: 0.5\n"
