"""The architectures of the networks, and the shipped graphs."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from engines.detection.detector import OUTPUT_NAMES
from engines.imaging.tiling import run_on_pair
from engines.runtime import open_runtime
from engines.runtime.manifest import SHIPPED_MODELS, ModelSet, load_manifest
from engines.training.export import Uint8InputWrapper
from engines.training.networks import cdssd, flownet2
from tests.support.inspection_harness import create_letter_page, paint_spot


def count_parameters(create_network):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in create_network().parameters())


def test_full_size_parameter_counts_match_the_paper():
    assert round(count_parameters(lambda: flownet2.FlowNet2(flownet2.FULL)) / 1e6, 1) == 162.5
    assert count_parameters(lambda: cdssd.CDSSD(cdssd.PAPER)) == 29_216_024


def test_the_full_size_detector_has_the_anchor_count_of_ssd512():
    with torch.device("meta"):
        heads = cdssd.CDSSD(cdssd.PAPER)(torch.empty(1, 3, 512, 512), torch.empty(1, 3, 512, 512))
    assert sum(head.numel() // 6 for head in heads) == 24_564


def test_all_five_flow_stages_run_and_receive_gradients():
    network = flownet2.FlowNet2(replace(flownet2.FULL, width_divisor=8, correlation_radius=2))
    flows = network(torch.rand(1, 3, 64, 128), torch.rand(1, 3, 64, 128))
    assert [flow.shape[1:] for flow in flows] == [(2, 16, 32)] * 4 + [(2, 64, 128)]
    flows[-1].square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in network.parameters())


def test_correlation_and_warping_agree_on_the_direction_of_flow():
    page = torch.randn(1, 64, 16, 16)
    scan = page.roll(2, 3)
    assert flownet2.correlate(page, scan, 1)[0, :, 8, 8].argmax() == 5
    flow = torch.tensor([2.0, 0]).view(1, 2, 1, 1).expand(1, 2, 16, 16)
    assert torch.allclose(flownet2.warp(scan, flow)[..., :14], page[..., :14], atol=1e-4)


@pytest.fixture(scope="module")
def image_pair():
    return create_letter_page().artwork[:416, :352].copy(), paint_spot(create_letter_page()).artwork[
        :416, :352
    ].copy()


def load_shipped_graph(name, precision="float"):
    return ModelSet(open_runtime("onnxruntime", precision), load_manifest()).get_graph(name)


@pytest.mark.parametrize("name", ["flow", "detector"])
def test_the_onnx_graph_matches_the_torch_weights(name, image_pair):
    if name == "flow":
        network = flownet2.FlowNet2(flownet2.SHIPPED)
        output_name = "flow"
        image_pair = [image[..., :1] for image in image_pair]
    else:
        network = cdssd.CDSSD(cdssd.SHIPPED, len(load_manifest().kinds))
        output_name = OUTPUT_NAMES[-1]
    network.load_state_dict(torch.load(SHIPPED_MODELS / f"{name}.pt"))
    with torch.no_grad():
        (expected,) = Uint8InputWrapper(network.eval(), slice(-1, None))(
            *(torch.tensor(image[None]) for image in image_pair)
        )
    assert np.allclose(
        run_on_pair(load_shipped_graph(name), *image_pair)[output_name], expected[0], atol=0.01
    )


def test_int8_logits_are_close_to_float(image_pair):
    float_logits, int8_logits = (
        run_on_pair(load_shipped_graph("detector", precision), *image_pair)["defects"]
        for precision in ("float", "int8")
    )
    assert float_logits.max() > 3
    assert 0 < np.abs(float_logits - int8_logits).mean() < 0.5
    # Far above any threshold, INT8 may saturate.
    assert int8_logits.max() > 0.75 * min(float_logits.max(), 10)


def test_tiled_and_untiled_inference_agree(image_pair):
    untiled, tiled = (
        run_on_pair(load_shipped_graph("detector"), *image_pair, tile_px)["defects"]
        for tile_px in (1024, 256)
    )
    assert np.sum((untiled > 0) & (tiled > 0)) > 0.85 * np.sum((untiled > 0) | (tiled > 0))
    assert np.abs(untiled - tiled).mean() < 0.1


def test_the_shipped_models_are_under_25_mb():
    assert sum(file.stat().st_size for file in SHIPPED_MODELS.rglob("*")) < 25e6
