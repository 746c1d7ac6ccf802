"""truth.json and VOC files, as people type and save them."""

import unicodedata

import pytest

from calibration.errors import InputError
from edge.offline.ground_truth import read_ground_truth

TRUTH_TEXT = '{"sheets": {"März": {"defects": [{"kind": "Störung ", "box": [1, 2, 3, 4], "note": "x"}]}}}'
VOC_TEXT = (
    "<annotation><object><name>Störung</name>"
    "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>3</xmax><ymax>4</ymax></bndbox></object></annotation>"
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("label_form", "scan_form"), [("NFC", "NFC"), ("NFD", "NFC"), ("NFC", "NFD")])
@pytest.mark.parametrize(("filename", "text"), [("truth.json", TRUTH_TEXT), ("scans/März.xml", VOC_TEXT)])
def test_encodings_and_unicode_forms_give_the_same_labels(
    tmp_path, filename, text, label_form, scan_form, encoding
):
    (tmp_path / "scans").mkdir()
    label_path = tmp_path / unicodedata.normalize(label_form, filename)
    label_path.write_text(unicodedata.normalize(label_form, text), encoding)
    scan_name = unicodedata.normalize(scan_form, "März")
    (defect,) = read_ground_truth(tmp_path, [scan_name]).sheets[scan_name].defects
    assert (defect.kind, defect.box) == ("Störung", (1, 2, 3, 4))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"sheets": {"1": {"verdict": "reject"}, "1": {}}}', "the key '1' is given twice"),
        ('{"sheets": {"1": {"defect": []}}}', "sheets.1 .*Rename it to 'defects'"),
        ('{"sheets": {"1": {"Verdict": "reject"}}}', "Rename it to 'verdict'"),
        ('{"sheets": {"1": {"defects": [{"Kind": "a", "box": [1, 2, 3, 4]}]}}}', "Rename it to 'kind'"),
        ('{"DPI": 300, "sheets": {"1": {}}}', "Rename it to 'dpi'"),
        ('{"dpi": NaN, "sheets": {}}', "dpi must be a finite number, got nan"),
        ('{"sheets": {"1": {"verdict": "REJECT"}}}', "must be 'pass' or 'reject', got 'REJECT'"),
        ('// March\n{"sheets": {}}', "line 1, column 1: not valid JSON at '// March"),
        ("", "not valid JSON at the end of the file"),
    ],
)
def test_errors_name_the_file_and_cause(tmp_path, text, message):
    (tmp_path / "truth.json").write_text(text)
    with pytest.raises(InputError, match=f"truth.json.*{message}"):
        read_ground_truth(tmp_path, ["1"])
