"""The paper's networks, its recipe and its table."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

from calibration.errors import InputError
from engines.detection import multibox
from engines.runtime.manifest import SHIPPED_MODELS, load_manifest
from engines.training import loop
from engines.training.datasets.labelled import CachedSheet
from engines.training.networks.cdssd import CDSSD, PAPER, Conv, fuse_pseudo_colour
from engines.training.research import full_size
from engines.training.research.classifier import Classifier
from engines.training.research.comparison_table import ROWS
from engines.training.research.variants import FULL_SIZE
from tests.engines.training.conftest import parse_json_lines, run_sheetgate

# The indices of the convolutions in torchvision's VGG16, and so in timm's.
VGG_LAYERS = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)


def reduce_widths(size):
    def reduce_width(layer):
        return layer._replace(width=layer.width // 32) if isinstance(layer, Conv) else layer

    return replace(
        size,
        blocks=tuple(block._replace(layers=tuple(map(reduce_width, block.layers))) for block in size.blocks),
    )


@pytest.fixture
def imagenet():
    """Random VGG16 weights at 1/32 of the width."""
    torch.manual_seed(0)
    layers = [layer for layer in CDSSD(reduce_widths(PAPER)).modules() if isinstance(layer, torch.nn.Conv2d)]
    return {
        f"features.{index}.{name}": weights
        for index, layer in zip(VGG_LAYERS, layers, strict=False)
        for name, weights in layer.state_dict().items()
    }


def test_every_network_has_the_parameters_of_table_1():
    with torch.device("meta"):
        networks = {name: CDSSD(size) for name, size in FULL_SIZE.items()} | {"vgg16": Classifier(1, 224)}
    thousands = {
        name: sum(map(torch.numel, network.parameters())) / 1000 for name, network in networks.items()
    }
    one_branch = dict.fromkeys(("pseudo_colour", "difference", "scan_only"), 24_386)
    expected = one_branch | {
        "cd_ssd": 29_216,
        "concatenate": 24_388,
        "multi_spectral": 28_059,
        "vgg16": 134_265,
    }
    assert thousands == pytest.approx(expected, abs=1)


def test_pseudo_colour_is_grey_where_the_images_agree():
    page, scan = torch.tensor([[0.5, 1, 0], [0.5, 0, 1]]).view(2, 1, 1, 1, 3).expand(2, 1, 3, 1, 3)
    grey, magenta, green = fuse_pseudo_colour(page, scan)[0, :, 0].T
    assert torch.allclose(
        torch.stack([grey, magenta, green]), torch.tensor([[0.5] * 3, [1, 0, 1], [0, 1, 0]])
    )


@pytest.mark.parametrize("variant", ["cd_ssd", "concatenate"])
def test_the_first_layer_includes_imagenet_normalisation(imagenet, variant):
    network = CDSSD(reduce_widths(FULL_SIZE[variant]))
    image = torch.rand(1, 3, 8, 8)
    full_size.initialise_weights(network, imagenet)
    normalised = (image - full_size.IMAGENET_MEAN) / full_size.IMAGENET_STD
    expected = F.conv2d(normalised, imagenet["features.0.weight"], imagenet["features.0.bias"])
    first_layer = network.blocks[0][0]
    assert torch.allclose(
        first_layer(image.repeat(1, first_layer.in_channels // 3, 1, 1))[..., 1:-1, 1:-1], expected, atol=1e-5
    )
    assert torch.equal(network.blocks[4][5].weight, imagenet["features.28.weight"])


def test_augmented_boxes_stay_on_their_defects_and_each_has_a_default_box():
    pair = np.zeros((2, 512, 512, 3), np.float32)
    boxes = np.array([[10, 100, 13, 400]], np.float32)
    pair[1, 100:400, 10:13] = 1
    defaults = full_size.build_default_boxes(PAPER)
    rng = np.random.default_rng(0)
    assert len(defaults) == 24_564
    for _ in range(8):
        (page, scan), augmented_boxes = full_size.augment_pair(pair, boxes, rng)
        defect_pixels = np.argwhere((scan > page)[..., 0])[:, ::-1]
        assert augmented_boxes.tolist() == [[*defect_pixels.min(0), *defect_pixels.max(0) + 1]]
        classes, offsets = full_size.match_default_boxes(augmented_boxes, defaults)
        assert classes.any()
        assert np.allclose(multibox.decode_boxes(offsets, defaults)[classes == 1], augmented_boxes, atol=0.01)


def test_the_backbone_is_frozen_for_the_first_half_also_across_a_restart(imagenet, tmp_path):
    np.save(tmp_path / "sheet.npy", np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), np.uint8))
    sheet = CachedSheet(tmp_path / "sheet.npy", np.array([[8.0, 8, 20, 20]]), *[np.empty(0)] * 3)
    for steps, frozen in ((2, True), (3, False)):
        network = CDSSD(reduce_widths(PAPER))
        full_size.initialise_weights(network, imagenet)
        head = network.heads["3"][1].bias.clone()
        loop.train_network(full_size.FullSizeTask(network, [sheet], 4, 1, 0), tmp_path / "run.pt", steps, 0)
        assert torch.equal(network.blocks[3][1].weight, imagenet["features.17.weight"]) == frozen
        assert not torch.equal(network.heads["3"][1].bias, head)


def test_the_recipe_is_cross_validated_on_a_labelled_folder(plant, imagenet, tmp_path, monkeypatch):
    save_file(imagenet, tmp_path / "vgg16")
    command = (
        "research",
        "paper",
        plant,
        "--run",
        tmp_path,
        "--folds",
        2,
        "--epochs",
        2,
        "--json",
        "--vgg16",
    )
    with pytest.raises(InputError, match=r"line\.cal can't be read"):
        run_sheetgate(*command, plant / "line.cal")
    with pytest.raises(InputError, match="not VGG16's"):
        run_sheetgate(*command, tmp_path / "vgg16")
    monkeypatch.setitem(FULL_SIZE, "cd_ssd", reduce_widths(PAPER))
    folds = parse_json_lines(run_sheetgate(*command, tmp_path / "vgg16"))
    assert [fold["fold"] for fold in folds] == [1, 2]
    assert sum(fold["defects_missed"]["of"] for fold in folds) == 8


def test_the_table_has_the_papers_rows_and_its_sheets_serve_to_train_pseudo_colour(tmp_path):
    budget = ("--run", tmp_path, "--sheets", 4, "--steps", 1)
    rows = parse_json_lines(run_sheetgate("research", "table", *budget, "--test-sheets", 2, "--json"))
    assert [row["method"] for row in rows] == [row.title for row in ROWS.values()]
    assert sum(row["paper"]["defects_missed_percent"] is not None for row in rows) == 8
    assert {row["defects_missed"]["of"] for row in rows} == {rows[0]["defects_missed"]["of"]} != {0}

    models = shutil.copytree(SHIPPED_MODELS, tmp_path / "models", ignore=shutil.ignore_patterns("pseudo*"))
    run_sheetgate("research", "train", "pseudo-colour", models, *budget, "--threshold-sheets", 0)
    assert load_manifest(models / "pseudo_colour").graphs["detector"].made["from_scratch"] is False
