"""Nearest-neighbour features: how much darker a patch is than the most similar good patch.

Unlike a linear filter, this tolerates any structure that the good scans contain, such as a board's edge.
Levels are clipped at the good scans' median, and lighter patches are not scored: otherwise, glare on good
material would fill the bank and set the threshold for dark marks too.
"""

from collections.abc import Sequence

import numpy as np

from engines.decor.network import CELL_PX
from engines.decor.training.graph_builder import GraphWriter
from engines.decor.training.matched_filters import extract_patches
from simulator.random_fields import Rng

# A patch is the mean grey of each of its cells, from -1 to 1, which keeps products precise in FP16.
MID_LEVEL = 128
PATCH_CELLS = 6
STRIDE_CELLS = 2
SAMPLE_COUNT = 40_000
BANK_SIZE = 256
# The nearest neighbour in one coreset is partly chance, so the score is the minimum over several.
BANK_COUNT = 3


def build_memory_bank(rng: Rng, good_images: Sequence[np.ndarray]) -> np.ndarray:
    """A coreset of the patches of `good_images` (uint8 RGB) and their mirror images."""
    patches = np.concatenate(
        [_extract_grey_patches(image).reshape(-1, PATCH_CELLS, PATCH_CELLS) for image in good_images]
    )
    patches = patches[rng.integers(len(patches), size=SAMPLE_COUNT)]
    np.minimum(patches, np.median(patches), out=patches)
    patches[::2] = patches[::2, ::-1]
    patches[SAMPLE_COUNT // 2 :] = patches[SAMPLE_COUNT // 2 :, :, ::-1]
    return select_coreset(patches.reshape(SAMPLE_COUNT, -1), BANK_SIZE)


def select_coreset(samples: np.ndarray, count: int) -> np.ndarray:
    """`count` rows of the float32 `samples`, by greedy k-centre selection."""
    squared_norms = (samples**2).sum(1)
    squared_distances = np.full(len(samples), np.inf, np.float32)
    indices = []
    for _ in range(count):
        indices.append(index := squared_distances.argmax())
        new_distances = squared_norms - 2 * (samples @ samples[index]) + squared_norms[index]
        np.minimum(squared_distances, new_distances, out=squared_distances)
    return samples[indices]


def _extract_grey_patches(image: np.ndarray) -> np.ndarray:
    windows = extract_patches(image, (CELL_PX, CELL_PX), PATCH_CELLS)[::STRIDE_CELLS, ::STRIDE_CELLS]
    return windows.mean(2) / MID_LEVEL - 1


def write_darkness(writer: GraphWriter, bank: np.ndarray) -> str:
    """Add the RMS of the levels by which each patch is darker than its nearest neighbour in `bank`."""
    cells = writer.add_pooling(writer.image, "Average", (CELL_PX, CELL_PX))
    grey = writer.add_conv(cells, np.full((1, 3, 1, 1), 1 / (3 * MID_LEVEL)), np.array([-1]))
    # The bank's maximum is the level that it was clipped at. Replication would enlarge a mark at the border.
    clipped = writer.add_node("Min", grey, np.array(bank.max()))
    padded = writer.add_padding(clipped, (PATCH_CELLS - 1) // 2, "reflect")
    identity = np.eye(PATCH_CELLS**2).reshape(-1, 1, PATCH_CELLS, PATCH_CELLS)
    patches = writer.add_conv(padded, identity, np.zeros(len(identity)), STRIDE_CELLS)
    deficit = writer.add_node("Relu", write_neighbour_offsets(writer, patches, bank))
    norm = writer.add_node("ReduceL2", deficit, axes=[1])
    levels = writer.add_node("Mul", norm, np.array(MID_LEVEL / PATCH_CELLS, np.float32))
    return writer.add_upsampling(levels, (STRIDE_CELLS, STRIDE_CELLS))


def write_neighbour_offsets(writer: GraphWriter, vectors: str, bank: np.ndarray) -> str:
    """Add the nearest row of the float32 `bank` minus each of `vectors`. Both tensors are NCHW."""
    # The search is in NHWC, because ONNX Runtime reduces the last axis fastest.
    products = writer.add_node("MatMul", writer.add_node("Transpose", vectors, perm=[0, 2, 3, 1]), bank.T)
    # The nearest neighbour maximises vector · neighbour - |neighbour|² / 2.
    affinity = writer.add_node("Sub", products, (bank**2).sum(1) / 2)
    neighbours = writer.add_node("Gather", bank, writer.add_node("ArgMax", affinity, axis=3, keepdims=0))
    return writer.add_node("Sub", writer.add_node("Transpose", neighbours, perm=[0, 3, 1, 2]), vectors)
