import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from edge.formats.images import write_image
from engines.baselines.one_class import classifiers
from engines.baselines.one_class.experiments import compute_inner_products
from engines.decor.alignment import FLOW_TERMS
from engines.decor.appearance import compute_terms
from engines.decor.network import load_graph, run_graph
from engines.decor.pattern_matching import PatternMatcher
from engines.decor.postprocessing import find_defects, pool_channel_peaks
from engines.decor.training.colour_bank import write_colour_distance
from engines.decor.training.dataset import Tile, fit_artwork_to_scans
from engines.decor.training.graph_builder import GraphWriter
from engines.decor.training.matched_filters import write_long_streak, write_matched_filters
from engines.decor.training.memory_bank import build_memory_bank, write_darkness
from engines.decor.training.pretrained import IMAGENET_MEAN, IMAGENET_STD, PretrainedBackbone, fetch_weights
from engines.decor.training.threshold import BLOCK_PX, estimate_threshold
from engines.runtime import open_runtime
from simulator.decors import draw_decor
from tests.engines.decor.conftest import run_cli
from tests.support.decor_harness import DecorHarness


def test_threshold_meets_false_alarm_rate_and_is_robust_to_outliers():
    rng = np.random.default_rng(0)
    rate = 1e-4
    peaks = 10 * rng.weibull(1.5, (30, 800))
    rates = [
        np.exp(-((estimate_threshold(trial_peaks, rate / BLOCK_PX**2) / 10) ** 1.5)) for trial_peaks in peaks
    ]
    assert rate / 10 < np.median(rates) < rate
    with_outliers = np.append(peaks[0], [500, 600])
    assert estimate_threshold(with_outliers, rate / BLOCK_PX**2) < 1.2 * estimate_threshold(
        peaks[0], rate / BLOCK_PX**2
    )


def test_artwork_is_rotated_to_match_scans_and_unrelated_artwork_is_rejected():
    harness = DecorHarness("marble", (704, 768), (256, 256))
    tiles = [Tile(str(index), harness.scan_window().scan) for index in range(3)]
    matcher = fit_artwork_to_scans(np.rot90(harness.artwork), tiles)
    assert matcher.pixels.shape == harness.artwork.shape and matcher.match_tile(harness.scan_window().scan)
    assert fit_artwork_to_scans(draw_decor(harness.rng, (704, 704), "marble"), tiles) is None


def test_memory_bank_scores_a_dark_mark_but_not_a_known_edge_or_glare():
    rng = np.random.default_rng(0)

    def draw_board(edge_column):
        pixels = rng.normal(180, 3, (128, 128, 3))
        pixels[:, :edge_column] -= 160
        return pixels.astype(np.uint8)

    writer = GraphWriter()
    bank = build_memory_bank(rng, [draw_board(column) for column in range(8, 24)])
    graph = load_graph(open_runtime(), writer.serialise_model(cells=write_darkness(writer, bank)))
    board = draw_board(13)
    board[20:32, 80:92] += 40
    board[84:96, 84:96] -= 40
    (darkness,) = run_graph(graph, board)
    assert darkness[:16].max() < 3
    # The mark covers 9 of a patch's 36 cells.
    assert darkness.max() == darkness[20:26, 20:26].max() == pytest.approx(40 * np.sqrt(9 / 36), rel=0.1)


def test_colour_bank_scores_a_new_colour_but_not_a_new_shape():
    rng = np.random.default_rng(0)
    good, scan = np.split(draw_decor(rng, (256, 768), "terrazzo"), [512])
    writer = GraphWriter()
    graph = load_graph(
        open_runtime(), writer.serialise_model(cells=write_colour_distance(rng, writer, [good]))
    )
    scan[40:56, 40:56] = good[100, 100]
    good_peak = run_graph(graph, scan).max()
    scan[120:128, 120:128] = (250, 240, 10)
    assert run_graph(graph, scan)[0, 30:32, 30:32].min() > 3 * good_peak


def test_long_streak_scores_a_faint_long_line_above_a_strong_short_one():
    rng = np.random.default_rng(0)
    good, scan = rng.normal(150, 3, (2, 256, 128, 3)).astype(np.uint8)
    writer = GraphWriter()
    outputs, response = write_matched_filters(rng, writer, [good])
    cells = writer.add_node("Concat", outputs[-1], write_long_streak(writer, response), axis=1)
    scan[:, 41] -= 4
    scan[120:140, 89] -= 40
    short_peaks, long_peaks = run_graph(
        load_graph(open_runtime(), writer.serialise_model(cells=cells)), scan
    ).max(1)
    assert short_peaks[89 // 4] > short_peaks[41 // 4]
    assert long_peaks[41 // 4] > 1.5 * long_peaks[89 // 4]


def test_nozzle_box_covers_the_part_of_the_streak_below_the_threshold():
    image = np.random.default_rng(0).normal(128, 3, (512, 64, 3)).astype(np.uint8)
    image[60:400, 30] += 8
    heat_maps = np.zeros((2, 128, 16), np.float32)
    heat_maps[1, 50:70, 7] = 1.2
    (defect,) = find_defects(heat_maps, image, 1, None)
    assert (defect.kind, defect.column) == ("nozzle", 30)
    assert defect.box == pytest.approx((30, 60, 31, 400), abs=4)


def test_tile_matches_two_parts_of_a_repeat_that_are_stored_apart():
    tile = draw_decor(np.random.default_rng(0), (384, 256), "granite")
    repeat = np.full((256, 1200, 3), 128, np.uint8)
    coverage = np.zeros((64, 300), bool)
    repeat[:, :200], repeat[:, 1040:] = tile[:, :200], tile[:, 224:]
    coverage[:, :49] = coverage[:, 261:] = True
    match = PatternMatcher(repeat, coverage).match_tile(tile)
    assert match.coverage == pytest.approx(0.92, abs=0.03)
    tile[100:108, 300:308] //= 2
    residual = np.abs(match.compute_residual(tile).astype(int) - 128).mean(2)
    assert residual[100:108, 300:308].mean() > 10 * residual[:, 240:].mean()


def test_tile_that_covers_only_a_narrow_strip_of_the_repeat_does_not_match():
    tile = draw_decor(np.random.default_rng(0), (640, 640), "granite")
    coverage = np.zeros((160, 160), bool)
    coverage[:, :8] = coverage[:, 70:78] = True
    assert PatternMatcher(tile, coverage).match_tile_at(tile, np.zeros(2, int)) is None


def test_sparse_motif_on_a_noisy_background_matches():
    rng = np.random.default_rng(0)
    artwork = np.full((704, 704, 3), 180, np.uint8)
    artwork[100:260, 100:260] = draw_decor(rng, (160, 160), "granite")
    tile = (artwork[40:424, 60:444] + rng.normal(0, 6, (384, 384, 1))).clip(0, 255).astype(np.uint8)
    match = PatternMatcher(artwork).match_tile(tile)
    assert match.corner == pytest.approx((40, 60), abs=1)


def test_hue_edge_is_attenuated_like_a_lightness_edge():
    artwork = np.full((288, 288, 3), (75, 95, 55), np.uint8)
    artwork[:, 100:200] = (115, 70, 40)
    artwork[:, 200:] = (175, 130, 100)
    flow = np.zeros((2, FLOW_TERMS, FLOW_TERMS), np.float32)
    gradient_energy = compute_terms(artwork, flow, artwork[16:-16, 16:-16])[3][128]
    assert gradient_energy[84] > gradient_energy[184] > 100


def test_onnx_resnet_matches_torch():
    weights = {name: torch.tensor(array) for name, array in load_file(fetch_weights("resnet18")).items()}
    functional = torch.nn.functional
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)

    def apply_conv_with_norm(tensor, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        tensor = functional.conv2d(tensor, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parameter_names = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(tensor, *(weights[f"{norm}.{name}"] for name in parameter_names))

    tensor = functional.avg_pool2d(
        torch.tensor((pixels.transpose(2, 0, 1) - IMAGENET_MEAN) / IMAGENET_STD)[None], 2
    )
    tensor = functional.max_pool2d(apply_conv_with_norm(tensor, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block, stride in (("layer1.0", 1), ("layer1.1", 1), ("layer2.0", 2), ("layer2.1", 1)):
        residual = apply_conv_with_norm(tensor, f"{block}.conv1", f"{block}.bn1", stride).relu()
        residual = apply_conv_with_norm(residual, f"{block}.conv2", f"{block}.bn2")
        tensor = (
            apply_conv_with_norm(tensor, f"{block}.downsample.0", f"{block}.downsample.1", 2)
            if stride > 1
            else tensor
        )
        tensor = (residual + tensor).relu()
    writer = GraphWriter()
    onnx = writer.serialise_model(cells=PretrainedBackbone("resnet18").write_resnet_stages(writer)[-1])
    np.testing.assert_allclose(run_graph(load_graph(open_runtime(), onnx), pixels), tensor[0], atol=1e-3)


def test_inner_products_match_explicit_gram_matrices_and_their_diagonals():
    feature_maps = np.random.default_rng(0).random((5, 6, 4))
    grams = feature_maps @ feature_maps.transpose(0, 2, 1)
    for form, features in (("Gram matrix", grams.reshape(5, -1)), ("normalised", grams.diagonal(0, 1, 2))):
        products, feature_count = compute_inner_products(feature_maps, form)
        assert feature_count == features.shape[1] and np.allclose(products, features @ features.T)


@pytest.mark.parametrize("loss", ["hinge", "distance"])
def test_kernel_form_training_matches_sgd_on_weights(monkeypatch, loss):
    monkeypatch.setattr(classifiers, "EPOCHS", 8)
    rng = np.random.default_rng(0)
    reference_count = 20
    samples = rng.normal(size=(3 * reference_count, 80))
    network = classifiers.OneClassNetwork(rng, samples @ samples.T, reference_count, 80)
    scaled = samples * np.sqrt(classifiers.SQUARED_NORM / (samples**2).sum(1, keepdims=True))
    inputs = torch.tensor(np.column_stack([scaled, np.ones(len(scaled))]))
    hidden_weights = (
        inputs.pinverse() @ torch.tensor(network._initial_preactivations).double()
    ).requires_grad_()
    output_weights = torch.tensor(network._initial_output_weights).double().requires_grad_()
    optimiser = torch.optim.SGD(
        [hidden_weights, output_weights], classifiers.LEARNING_RATE, weight_decay=classifiers.WEIGHT_DECAY
    )
    for _ in range(classifiers.EPOCHS):
        reference, noise, _ = ((inputs @ hidden_weights).relu() @ output_weights).view(3, -1)
        # With 20 samples, the nu- and rho-quantiles both select only the minimum.
        hinge = (reference.detach().quantile(classifiers.NU) - reference).relu().mean()
        optimiser.zero_grad()
        (hinge if loss == "hinge" else 1 - torch.tanh(reference.min() - noise.min())).backward()
        optimiser.step()
    outputs = ((inputs @ hidden_weights).relu() @ output_weights).detach().numpy()
    expected = outputs - np.quantile(outputs[:reference_count], classifiers.NU)
    np.testing.assert_allclose(network.fit_and_score(loss), expected, atol=2e-3)


def test_research_prints_both_tables(tmp_path):
    write_image(tmp_path / "wood.png", draw_decor(np.random.default_rng(0), (256, 256), "wood"))
    size_options = ["--patches", 20, "--line-patches", 10, "--line-patch-px", 32]
    result = run_cli(
        "research", "decor", tmp_path / "wood.png", *size_options, "--backbone", "vgg16", "--json"
    )
    rows = {
        (row["anomaly"], row["classifier"], row["features"]): row
        for row in map(json.loads, result.stdout.splitlines())
    }
    assert len(rows) == 4 * 3 + 4 * 9
    for classifier in ("SVM RBF", "NN hinge"):
        assert rows["128 lines of 24", classifier, "normalised"]["auc"] > 0.9


@pytest.mark.parametrize("heat_threshold", [0.0, 0.4, 1.0, 3.0])
def test_pooling_raises_heat_without_crossing_threshold(heat_threshold):
    for peaks in np.random.default_rng(0).normal(0.3, 0.6, (200, 8)):
        heat = pool_channel_peaks(peaks, heat_threshold)
        assert heat >= peaks.max() - 1e-9 and (heat > heat_threshold) == (peaks.max() > heat_threshold)
    assert pool_channel_peaks(np.array([0.5, 0.5, -1]), 1) == 0.75
