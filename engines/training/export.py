"""Export torch modules to ONNX graphs, in float and in INT8 with explicit Q/DQ nodes."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from engines.detection.verifier import PATCH_SHAPE_RANGES
from engines.imaging.tiling import get_pair_shape_ranges
from engines.runtime.base import Precision, ShapeRanges
from engines.runtime.manifest import GraphEntry, compute_file_sha256
from engines.runtime.quantisation import quantise_model

OPSET = 17
# A page and its registered scan, each (H, W, C) uint8.
ImagePair = tuple[np.ndarray, np.ndarray]


class Uint8InputWrapper(nn.Module):
    """Feeds (N, H, W, C) uint8 images to `network` as (N, C, H, W) in [0, 1], and slices its outputs."""

    def __init__(self, network: nn.Module, output_slice: slice):
        super().__init__()
        self.network = network
        self.output_slice = output_slice

    def forward(self, page: Tensor, scan: Tensor) -> list[Tensor]:
        images = (image.float().permute(0, 3, 1, 2) / 255 for image in (page, scan))
        return self.network(*images)[self.output_slice]


def write_onnx(
    module: nn.Module, inputs: dict[str, Tensor], output_names: Sequence[str], shapes: ShapeRanges, file: Path
) -> None:
    dynamic_axes = {
        name: {
            axis: f"size_{len(min_shape) - axis}" if len(min_shape) > 1 else "size_2"
            for axis in range(len(min_shape))
            if min_shape[axis] != max_shape[axis]
        }
        for name, (min_shape, _, max_shape) in shapes.items()
    }
    with warnings.catch_warnings():
        # The tracing exporter is deprecated, but writes opset 17, which every JetPack's TensorRT reads.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(), tuple(inputs.values()), file, input_names=list(inputs),
            output_names=list(output_names), dynamic_axes=dynamic_axes, opset_version=OPSET, dynamo=False,
        )  # fmt: skip
    _unshare_weights(file)


def _unshare_weights(file: Path) -> None:
    """Duplicate equal weights. The exporter links them by Identity nodes, which the quantiser skips."""
    model = onnx.load(file)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    identities = [
        node for node in model.graph.node if node.op_type == "Identity" and node.input[0] in weights
    ]
    for node in identities:
        model.graph.initializer.append(weights[node.input[0]])
        model.graph.initializer[-1].name = node.output[0]
        model.graph.node.remove(node)
    onnx.save(model, file)


def create_graph_entry(
    files: dict[Precision, Path], shapes: ShapeRanges, provenance: dict[str, Any]
) -> GraphEntry:
    return GraphEntry(
        files={precision: file.name for precision, file in files.items()},
        sha256={precision: compute_file_sha256(file) for precision, file in files.items()},
        shapes=dict(shapes),
        made=provenance,
        directory=files["float"].parent,
    )


def export_network(
    network: nn.Module,
    output_names: Sequence[str],
    pairs: Sequence[ImagePair],
    stem: Path,
    provenance: dict[str, Any],
) -> GraphEntry:
    """`output_names` name the network's last outputs. `pairs` calibrate the INT8 scales."""
    files: dict[Precision, Path] = {
        "float": stem.with_suffix(".onnx"),
        "int8": stem.with_suffix(".int8.onnx"),
    }
    shapes = get_pair_shape_ranges(pairs[0][0].shape[2])
    inputs = {name: torch.tensor(image[None]) for name, image in zip(shapes, pairs[0], strict=True)}
    write_onnx(
        Uint8InputWrapper(network, slice(-len(output_names), None)),
        inputs,
        output_names,
        shapes,
        files["float"],
    )
    feeds = ({"page": page[None], "scan": scan[None]} for page, scan in pairs)
    quantise_model(files["float"], files["int8"], feeds)
    return create_graph_entry(files, shapes, _save_weights(network, stem) | provenance)


def export_verifier(network: nn.Module, stem: Path, provenance: dict[str, Any]) -> GraphEntry:
    """Export in float only: the network is cheap, and its regressions subtract nearly equal numbers."""
    file = stem.with_suffix(".onnx")
    inputs = {
        name: torch.zeros(opt_shape, dtype=torch.uint8)
        for name, (_, opt_shape, _) in PATCH_SHAPE_RANGES.items()
    }
    write_onnx(Uint8InputWrapper(network, slice(-1, None)), inputs, ["logits"], PATCH_SHAPE_RANGES, file)
    return create_graph_entry(
        {"float": file, "int8": file}, PATCH_SHAPE_RANGES, _save_weights(network, stem) | provenance
    )


def _save_weights(network: nn.Module, stem: Path) -> dict[str, Any]:
    """Save the state for fine-tuning, since ONNX folds batch norm. Return provenance for the manifest."""
    torch.save(network.state_dict(), stem.with_suffix(".pt"))
    return {"parameters": sum(parameter.numel() for parameter in network.parameters())}
