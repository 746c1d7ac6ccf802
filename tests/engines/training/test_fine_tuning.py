"""Training and evaluating on a plant's own labels."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage, special

from calibration.errors import InputError
from calibration.geometry import Geometry
from edge.formats.images import read_scan, write_image
from edge.offline.fine_tuning import FineTuner
from edge.offline.labelled_dataset import LabelledDataset
from engines.detection import multibox
from engines.detection.box_regression import extract_boxed_candidates
from engines.detection.detector import DetectorOutput
from engines.evaluation.class_metrics import ClassMetrics
from engines.evaluation.metrics import EvaluatedSheet, Label
from engines.imaging.warp import Warp
from engines.registration.aligner import AlignedScan
from engines.results import Defect, Reason
from engines.runtime.manifest import SHIPPED_MODELS, load_manifest
from engines.settings import Sensitivity
from engines.training.datasets.labelled import map_scan_points_to_page
from engines.training.tasks.labelled_detector import CROP_PX, FineTuningTask, encode_targets
from tests.engines.training.conftest import parse_json_lines, run_sheetgate


def format_voc(defects, size=(0, 0), difficult=0):
    objects = "".join(
        f"<object>\n<name>{defect['kind']}</name>\n<difficult>{difficult}</difficult>\n<bndbox>"
        + "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*defect["box"])
        + "</bndbox></object>\n"
        for defect in defects
    )
    return "<annotation><size><width>{}</width><height>{}</height></size>{}</annotation>".format(
        *size, objects
    )


@pytest.fixture
def unlabelled_directory(plant, tmp_path):
    return shutil.copytree(plant, tmp_path / "plant", ignore=shutil.ignore_patterns("truth.json"))


def prepare_sheet(directory, run, name):
    trainer = FineTuner(LabelledDataset(directory), None, Sensitivity(), None)
    return trainer.prepare_sheets([pairing for pairing in trainer.dataset.pairs if pairing.name == name], run)


def test_a_plants_classes_and_loose_boxes_are_learned(plant, tmp_path):
    run_sheetgate("train", plant, "--run", tmp_path, "--detector-steps", 110, "--held-out", 0.4)
    manifest = load_manifest(tmp_path / "models")
    assert manifest.kinds == ("bar", "blot")
    assert "referee" not in manifest.graphs
    assert "2 held-out sheets" in manifest.threshold_from
    assert manifest.graphs["detector"].made["labelled_sheets"] == 3
    (summary,) = parse_json_lines(
        run_sheetgate("evaluate", plant, "--models", tmp_path / "models", "--iou", 0.33, "--json")
    )
    # A box drawn tightly around either mark would have an IoU of 0.2 at most.
    assert summary["by_class"]["f_score"] > 0.85
    assert summary["by_class"]["mean_average_precision"] > 0.85
    assert summary["good_sheets_rejected"]["count"] == 0


def test_training_from_scratch_skips_unusable_sheets(plant, tmp_path, caplog):
    directory = shutil.copytree(plant, tmp_path / "plant")
    truth = directory / "truth.json"
    truth.write_text(truth.read_text().replace('"defects": []', '"verdict": "reject"'))
    write_image(directory / "scans/a.png", read_scan(directory / "scans/a.png").pixels[:300], 100)
    run_sheetgate(
        "train", directory, "--run", tmp_path, "--detector-steps", 1, "--from-scratch", "--held-out", 0
    )
    provenance = load_manifest(tmp_path / "models").graphs["detector"].made
    assert provenance["from_scratch"] and provenance["labelled_sheets"] == 3
    assert all(
        fragment in caplog.text for fragment in ("good.png is skipped", "a.png is skipped", "is not set")
    )
    shutil.copy(directory / "references/a.png", directory / "scans/a.png")
    with pytest.raises(InputError, match=r"a\.png: the scan has 360 columns"):
        run_sheetgate("train", directory, "--run", tmp_path, "--held-out", 0)
    with pytest.raises(InputError, match="must be kept"):
        run_sheetgate("train", directory, "--run", tmp_path, "--output", SHIPPED_MODELS)


def test_boxes_drawn_on_a_scan_are_mapped_to_its_page(plant, unlabelled_directory, tmp_path):
    (result,) = parse_json_lines(
        run_sheetgate("inspect", plant / "references/a.png", plant / "scans/a.png", "--json")
    )
    detections = result["defects"]
    on_scan = [{"kind": "mark", "box": defect["scan_box"]} for defect in detections]
    (unlabelled_directory / "scans/a.xml").write_text(
        format_voc(on_scan, read_scan(plant / "scans/a.png").pixels.shape[1::-1])
    )
    (sheet,) = prepare_sheet(unlabelled_directory, tmp_path, "a")
    assert np.abs(sheet.boxes - [defect["box"] for defect in detections]).max() < 3
    assert np.abs(sheet.boxes - [defect["box"] for defect in on_scan]).max() > 10
    (summary,) = parse_json_lines(run_sheetgate("evaluate", unlabelled_directory, "--json"))
    assert (summary["defects_missed"]["count"], summary["defects_missed"]["of"]) == (0, 2)

    (unlabelled_directory / "scans/a.xml").write_text(format_voc(on_scan, (512, 512)))
    with pytest.raises(InputError, match=r"a\.png: its labels were drawn on an image of another size"):
        prepare_sheet(unlabelled_directory, tmp_path, "a")


def test_points_round_trip_through_a_distorted_scan():
    geometry = Geometry(100, 110, 6 * np.sin(np.arange(400) / 90), np.zeros(3))
    warp = Warp.from_affine((200, 200), np.array([[1, 0.02, 9], [-0.02, 1, 5]]), 4)
    aligned = AlignedScan(None, None, None, warp, 4, {}, (), 0.6, geometry)
    points = np.random.default_rng(0).uniform(0, 200, (50, 2))
    assert np.abs(map_scan_points_to_page(aligned.map_to_raw_scan(points), aligned) - points).max() < 0.1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_voc_is_read_as_editors_save_it(unlabelled_directory, encoding):
    (unlabelled_directory / "Annotations").mkdir()
    text = format_voc([{"kind": " Öl &amp; Fett ", "box": [1, "2.0", " 30 ", 40]}])
    (unlabelled_directory / "Annotations/a.XML").write_text(text, encoding, newline="\r\n")
    (unlabelled_directory / "Annotations/._a.xml").write_bytes(b"\0\5")
    (unlabelled_directory / "scans/b.xml").write_text(
        format_voc([{"kind": "x", "box": [1, 2, 3, 4]}], difficult=1)
    )
    sheets = LabelledDataset(unlabelled_directory).truth.sheets
    assert [(defect.kind, defect.box) for defect in sheets["a"].defects] == [("Öl & Fett", (1, 2, 30, 40))]
    assert (sheets["b"].defects, sheets["b"].ignore, sheets["good"].defects) == ([], [(1, 2, 3, 4)], [])


@pytest.mark.parametrize(
    ("name", "text", "expected_error"),
    [
        ("a.xml", "<annotation><object>", r"a\.xml is not well-formed"),
        ("a.xml", "<annotations/>", "not a VOC"),
        ("a.xml", format_voc([{"kind": "x", "box": [1, "nan", 3, 4]}]), "ymin is 'nan'"),
        ("a.xml", format_voc([{"kind": "x", "box": [9, 2, 3, 4]}]), "positive width and height"),
        ("a.xml", format_voc([{"kind": "", "box": [1, 2, 3, 4]}]), r"defects\.0\.kind"),
        ("stray.xml", format_voc([]), "don't both have stray"),
        ("notes.txt", "", r"no truth\.json, and no VOC"),
    ],
)
def test_bad_labels_are_refused_by_name(unlabelled_directory, name, text, expected_error):
    (unlabelled_directory / "scans" / name).write_text(text)
    with pytest.raises(InputError, match=expected_error):
        LabelledDataset(unlabelled_directory)


def test_a_crops_labels_follow_its_scaling_flips_and_rotations(plant, tmp_path):
    task = FineTuningTask(prepare_sheet(plant, tmp_path, "a"), ("bar", "blot"), True)
    rng = np.random.default_rng(0)
    crops = [
        (pair, crop_targets)
        for pair, crop_targets in (task.sample_crop(rng) for _ in range(60))
        if crop_targets.peak_mask.any()
    ]
    assert len(crops) > 20
    for (page, scan), crop_targets in crops:
        x, y = (4 * (np.argwhere(crop_targets.peak_mask).mean(0)[::-1] + 0.5)).astype(int)
        assert (page.astype(int) - scan)[y - 3 : y + 3, x - 3 : x + 3].max() > 60


def test_the_targets_of_any_box_decode_to_that_box():
    rng = np.random.default_rng(0)
    for _ in range(100):
        size = rng.integers(2, CROP_PX, 2)
        corner = rng.integers(0, CROP_PX - size)
        box = np.r_[corner, corner + size]
        crop_targets = encode_targets(box[None].astype(float), [0], np.empty((0, 4)))
        maps = SimpleNamespace(
            logits=np.where(crop_targets.core_weights > 0, 5, -5).astype(np.float32),
            read_head={"edges": np.moveaxis(crop_targets.edges, 2, 0)}.get,
            kinds=("only",),
            compute_kind_probabilities=lambda cells: special.softmax(np.zeros((len(cells), 1)), 1),
        )
        (finding,) = extract_boxed_candidates(maps, 0, quarter_turns=False)
        assert np.abs(finding.regressed_box - box).max() <= 2
        assert multibox.compute_intersections(
            finding.box[None], finding.regressed_box[None]
        ) == multibox.compute_areas(finding.regressed_box)


class AsymmetricDetector:
    """A fake detector that is confident of the class only if the stroke is to the right of the blot."""

    def run_on_device(self, page, scan):
        dark = 1 - scan[0, ::4, ::4, 0] / 255
        blot = dark > 0.9
        defects = np.where(blot, 5, -9).astype(np.float32)
        left_of_stroke = blot & (np.roll(dark, -3, 1) > 0.3)
        confident = ndimage.maximum_filter(left_of_stroke.astype(np.float32), 5)[::2, ::2]
        kinds = np.stack([np.full_like(confident, 0.5), 9 * confident])
        return {
            "edges": np.ones((1, 4, *confident.shape), np.float32),
            "defects": defects[None, None],
            "kinds": kinds[None],
        }


def test_an_uncertain_class_is_resolved_by_mirrored_views():
    page = np.full((128, 128, 3), 255, np.uint8)
    scan = page.copy()
    scan[60:68, 60:68] = 0
    scan[60:68, 48:56] = 128
    maps = DetectorOutput(AsymmetricDetector(), ("guess", "right"), page, scan)
    (finding,) = extract_boxed_candidates(maps, 0, quarter_turns=False)
    assert maps.compute_kind_probabilities(finding.cells)[:, 0].min() > 0.5
    assert finding.kind == "right"


def test_class_metrics_follow_pascal_voc():
    first_box, second_box, background, ignored = ((x, 0, x + 20, 20) for x in (0, 100, 200, 300))
    labels = [Label("open", first_box, 1), Label("open", second_box, 1)]
    boxes = [(first_box, 0.9), (first_box, 0.8), (ignored, 0.75), (second_box, 0.7), (background, 0.6)]
    detections = [Defect(box, "open", score) for box, score in boxes]
    misclassified = Defect(first_box, "open", 0.55, kind_chances={"open": 0.6, "spur": 0.4})
    results = [
        EvaluatedSheet("1", labels, True, Reason.DEFECT, detections, [ignored]),
        EvaluatedSheet("2", [Label("spur", first_box, 1)], True, Reason.DEFECT, [misclassified]),
        EvaluatedSheet("faulty somewhere", [], True, Reason.DEFECT, detections),
    ]
    metrics = ClassMetrics(results, 0.33)
    summary = metrics.build_summary(0.5)
    assert summary["kinds"]["open"]["average_precision"] == pytest.approx((1 + 2 / 3) / 2)
    assert (summary["kinds"]["spur"]["average_precision"], summary["kinds"]["spur"]["recall"]) == (1, 0)
    assert (summary["precision"], summary["recall"], summary["f_score"]) == (2 / 5, 2 / 3, 0.5)
    assert ClassMetrics([], 0.33).build_summary(0.5)["f_score"] == 0
