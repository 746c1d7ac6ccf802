"""Per-cell features, from convolution filters trained on the decor and optionally from ResNet-18."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from engines.decor.network import CELL_PX
from engines.decor.training.graph_builder import GraphWriter
from engines.decor.training.matched_filters import extract_patches
from engines.decor.training.perceptron import Perceptron
from engines.decor.training.pretrained import PretrainedBackbone
from engines.decor.training.synthetic_defects import DEFECT_KINDS, SyntheticSample
from simulator.random_fields import Rng

KERNEL_PX = 6
STRIDE_PX = 2
PATCHES_PER_CLASS = 12_000
TRAINING_STEPS = 400


@dataclass(frozen=True)
class FeatureLevel:
    """Average pooling by `downsampling`, convolution, then `max_pooling`. Both are (rows, columns)."""

    downsampling: tuple[int, int]
    max_pooling: tuple[int, int]
    filter_count: int
    defect_kinds: tuple[str, ...]


BLOB_KINDS = ("stray_ink", "excess_ink", "water", "void")
FEATURE_LEVELS = (
    FeatureLevel((1, 1), (2, 2), 32, ("dust", "fibre", "small_drip", "void")),
    FeatureLevel((2, 2), (1, 1), 16, ("fibre", "small_drip", *BLOB_KINDS)),
    FeatureLevel((4, 4), (1, 1), 16, BLOB_KINDS),
    FeatureLevel((16, 16), (1, 1), 11, BLOB_KINDS),
    FeatureLevel((8, 1), (1, 2), 16, ("nozzle",)),
)


def write_backbone(
    rng: Rng, writer: GraphWriter, samples: Sequence[SyntheticSample], pretrained: PretrainedBackbone | None
) -> list[str]:
    """Train each level's filters and add them to `writer`. Returns feature maps with a stride of CELL_PX."""
    feature_maps = []
    for level in FEATURE_LEVELS:
        image = writer.add_padding(
            writer.add_pooling(writer.image, "Average", level.downsampling), (KERNEL_PX - 1) // 2
        )
        activations = writer.add_node(
            "Relu", writer.add_conv(image, *_train_filters(rng, samples, level), STRIDE_PX)
        )
        upsampling = np.multiply(level.downsampling, level.max_pooling) * STRIDE_PX // CELL_PX
        peaks = writer.add_pooling(activations, "Max", level.max_pooling)
        feature_maps.append(writer.add_upsampling(peaks, upsampling.tolist()))
    if pretrained:
        feature_maps += map(writer.add_upsampling, pretrained.write_resnet_stages(writer), ((2, 2), (4, 4)))
    return feature_maps


def _train_filters(
    rng: Rng, samples: Sequence[SyntheticSample], level: FeatureLevel
) -> tuple[np.ndarray, np.ndarray]:
    """Convolution weights and bias: the hidden layer of a perceptron fitted to whitened patches."""
    defect_labels = [DEFECT_KINDS.index(kind) + 1 for kind in level.defect_kinds]
    patches_per_image = -(-PATCHES_PER_CLASS // len(samples))
    patches = []
    targets = []
    for image, labels, contrasts in samples:
        windows = extract_patches(image, level.downsampling, KERNEL_PX)[::STRIDE_PX, ::STRIDE_PX]
        for class_mask in (np.isin(labels, defect_labels), labels == 0):
            cells = np.argwhere(class_mask)
            cells = cells[rng.choice(len(cells), min(patches_per_image, len(cells)), replace=False)]
            positions_px = cells * CELL_PX + rng.integers(CELL_PX, size=cells.shape)
            window_indices = positions_px // level.downsampling // STRIDE_PX
            patches.append(windows[tuple(window_indices.T)].reshape(len(cells), 3 * KERNEL_PX**2))
            targets.append(contrasts[tuple(cells.T)])
    features = np.concatenate(patches)
    perceptron = Perceptron(rng, features, (level.filter_count,), whiten=True)
    perceptron.fit(features, np.concatenate(targets), TRAINING_STEPS)
    weights, bias = perceptron.export_layers()[0]
    return weights.T.reshape(-1, 3, KERNEL_PX, KERNEL_PX), bias
