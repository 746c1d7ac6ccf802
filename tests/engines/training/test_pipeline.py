"""Training on simulated sheets: the loop, the sample cache and every stage."""

import numpy as np
import pytest
import torch

from calibration.errors import InputError
from engines.detection.grouping import AFFINITY_MODEL_FILE
from engines.evaluation.assets import AssetSet
from engines.imaging.raster import Raster
from engines.inspector import Inspector
from engines.preprocessing.reference import prepare_page
from engines.runtime.manifest import SHIPPED_MODELS, load_manifest
from engines.settings import Handling, Sensitivity
from engines.training import loop
from engines.training.datasets.simulated import generate_detector_sample
from engines.training.pipeline import TrainingBudget, train_models
from engines.training.sample_cache import load_or_generate_samples
from engines.training.tasks.detector import DetectorTask
from tests.support.inspection_harness import create_letter_page, paint_spot


@pytest.fixture(scope="module")
def samples():
    assets = AssetSet.load_split(None, False)
    generated = (generate_detector_sample(assets, SHIPPED_MODELS, 0, index) for index in range(4))
    return [sample for sample in generated if sample]


class InterruptedTask(DetectorTask):
    remaining_steps = 3

    def compute_loss(self, rng, device):
        self.remaining_steps -= 1
        if self.remaining_steps < 0:
            raise KeyboardInterrupt
        return super().compute_loss(rng, device)


def test_a_resumed_run_equals_an_uninterrupted_one(samples, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_STEPS", 2)
    torch.manual_seed(0)
    uninterrupted = loop.train_network(DetectorTask(samples), tmp_path / "uninterrupted.pt", 5, seed=0)
    torch.manual_seed(0)
    with pytest.raises(KeyboardInterrupt):
        loop.train_network(InterruptedTask(samples), tmp_path / "interrupted.pt", 5, seed=0)
    resumed = loop.train_network(DetectorTask(samples), tmp_path / "interrupted.pt", 5, seed=0)
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), atol=1e-4, rtol=1e-3)


def test_training_from_scratch_writes_every_graph(tmp_path):
    manifest = train_models(
        TrainingBudget(3, 30, 3, 2, 3, 2, 0, seed=5), tmp_path, tmp_path / "models", None, None, 1
    )
    assert load_manifest(tmp_path / "models").identity == manifest.identity
    assert set(manifest.graphs) == set(load_manifest().graphs)
    assert manifest.graphs["detector"].made["detector_steps"] == 2
    assert manifest.format_version == 2
    with pytest.raises(InputError, match="another seed"):
        train_models(
            TrainingBudget(3, 30, 3, 2, 3, 2, 0, seed=6), tmp_path, tmp_path / "models", None, None, 1
        )


def test_models_started_from_the_shipped_ones_inspect(inspection_harness, tmp_path):
    models = tmp_path / "models"
    manifest = train_models(
        TrainingBudget(2, 0, 3, 0, 2, 2, 2, seed=0), tmp_path, models, None, SHIPPED_MODELS, 1
    )
    assert manifest.threshold_from.startswith("2 good simulated sheets")
    # One AdamW step moves each of the shipped affinity model's weights by about the learning rate, 0.005.
    with np.load(models / AFFINITY_MODEL_FILE.name) as trained, np.load(AFFINITY_MODEL_FILE) as shipped:
        assert sorted(trained) == sorted(shipped)
        assert np.array_equal(trained["kinds"], shipped["kinds"])
        for name in set(shipped) - {"kinds"}:
            assert 0 < np.abs(trained[name] - shipped[name]).max() < 0.01
    inspector = Inspector(
        inspection_harness.runtime, inspection_harness.calibration, Sensitivity(), Handling(), models
    )
    page = prepare_page(
        Raster(create_letter_page().artwork, 100), inspection_harness.calibration, Sensitivity()
    )
    assert (
        len(
            inspector.inspect(
                page, Raster(inspection_harness.simulate_scan(paint_spot(create_letter_page())), 100)
            ).defects
        )
        == 1
    )


def generate_arrays(index):
    """Sheet 0 is unusable, sheet 1 has one array and sheet 2 has two."""
    return [np.full((index, 2), index, np.int8), np.empty((0, 4))][:index] or None


def test_a_cache_of_pickles_is_regenerated_and_a_damaged_shard_is_named(tmp_path, caplog):
    # A format 1 shard: the pickle of a class that can't be imported.
    (tmp_path / "0-3.ream").write_bytes(b"cengines.training.removed\nSample\n.")
    for generate in (generate_arrays, None):
        cached = load_or_generate_samples(generate, tmp_path, 3, 1)
        assert [len(arrays) for arrays in cached] == [1, 2]
        for actual, expected in zip(cached[1], generate_arrays(2), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
    assert "*.ream: an earlier release wrote these" in caplog.text
    (shard,) = tmp_path.glob("*.npz")
    for content in (shard.read_bytes()[:100], b"", b"text"):
        shard.write_bytes(content)
        with pytest.raises(InputError, match=f"{shard.name} is damaged"):
            load_or_generate_samples(generate_arrays, tmp_path, 3, 1)
