"""Aligns a crop of the artwork to a tile by coarse-to-fine Lucas–Kanade.

The flow is too smooth to fit a defect. It is (2, FLOW_TERMS, FLOW_TERMS) float32: the coefficients of x
and y, in full-resolution pixels.
"""

from functools import lru_cache
from itertools import combinations_with_replacement
from typing import NamedTuple

import cv2
import numpy as np

from engines.imaging import ops
from engines.runtime.device_array import Array
from engines.runtime.kernel import kernel

# The pyramid's downsampling factors, coarse to fine, and the alignment iterations at each.
SEARCH_FACTOR = 4
PYRAMID_FACTORS = (SEARCH_FACTOR, 2)
ITERATION_COUNTS = (3, 2)
# A crop of the artwork extends this far beyond the tile on each side.
MARGIN_PX = 16
# The flow is a 2D Legendre series with FLOW_TERMS terms per axis.
FLOW_TERMS = 4
FLOW_BLOCKS = 16
GRADIENT_BORDER_PX = 4
# A shift is unobservable along wood grain and in flat areas, so steps are damped and curvature is penalised.
FLOW_DAMPING = 2e-4
STIFFNESS = np.tile(
    4e-3 * np.maximum(np.add.outer(*[np.arange(FLOW_TERMS)] * 2) - 1, 0).ravel() ** 2, 2
).astype(np.float32)
# Contrast normalisation does not amplify detail below this many levels, which may be noise.
NOISE_FLOOR_LEVELS = 1.0
# Nor below this fraction of the image's mean energy: a plain background's noise would outweigh sparse motifs.
RELATIVE_NOISE_FLOOR = 0.05
CENTRAL_DIFFERENCE = np.array([[-0.5, 0, 0.5]], np.float32)


class TileLevel(NamedTuple):
    """One level of a tile's pyramid, as float32."""

    # (rows, columns).
    detail: Array
    # (2, rows, columns): in x and in y.
    gradients: Array
    # (3, FLOW_BLOCKS²): the block means of the gradients' products xx, xy and yy.
    gradient_products: Array


def extract_detail(luma: Array, factor: int, relative_floor: float = RELATIVE_NOISE_FLOOR) -> Array:
    """The band-pass of the uint8 `luma`, downsampled by `factor`, as float32.

    Local contrast is normalised, so that no stain or knot dominates a correlation.
    """
    height, width = (side // factor for side in luma.shape)
    grey = ops.resize(luma[: height * factor, : width * factor], (width, height), cv2.INTER_AREA)
    band_pass = ops.blur_box(grey, (3, 3), np.float32) - ops.blur_box(grey, (11, 11), np.float32)
    energy = ops.blur_box(band_pass * band_pass, (15, 15))
    return band_pass / np.sqrt(energy + (relative_floor * energy.mean() + NOISE_FLOOR_LEVELS**2))


def compute_gradients(image: Array) -> list[Array]:
    """Central differences in x and in y."""
    return [ops.correlate(image, weights) for weights in (CENTRAL_DIFFERENCE, CENTRAL_DIFFERENCE.T)]


@lru_cache(maxsize=64)
def _build_legendre_basis(length: int, padding_px: int = 0) -> np.ndarray:
    """(length + 2 × padding_px, FLOW_TERMS) float32, sampled at pixel centres."""
    positions = (np.arange(-padding_px, length + padding_px) + 0.5) * 2 / length - 1
    return np.polynomial.legendre.legvander(positions, FLOW_TERMS - 1).astype(np.float32)


BLOCK_BASIS = np.kron(_build_legendre_basis(FLOW_BLOCKS), _build_legendre_basis(FLOW_BLOCKS))


@kernel
def build_tile_pyramid(tile: Array) -> list[TileLevel]:
    """`tile` is uint8 RGB."""
    luma = ops.convert_to_luma(tile)
    levels = []
    for factor in PYRAMID_FACTORS:
        detail = extract_detail(luma, factor)
        # The border is zeroed, because its detail was filtered without the pixels beyond the tile.
        interior = slice(GRADIENT_BORDER_PX, -GRADIENT_BORDER_PX)
        gradients = [
            np.pad(gradient[interior, interior], GRADIENT_BORDER_PX) for gradient in compute_gradients(detail)
        ]
        levels.append(_build_level(detail, np.stack(gradients)))
    return levels


@kernel
def mask_pyramid(pyramid: list[TileLevel], mask: Array) -> list[TileLevel]:
    """A pyramid that ignores the tile where `mask`, which is float32 of any resolution, is 0."""
    level_masks = [ops.resize(mask, level.detail.shape[::-1]) for level in pyramid]
    return [
        _build_level(level.detail * level_mask, level.gradients * level_mask)
        for level, level_mask in zip(pyramid, level_masks, strict=True)
    ]


def _build_level(detail: Array, gradients: Array) -> TileLevel:
    products = [
        ops.resize(first * second, (FLOW_BLOCKS, FLOW_BLOCKS), cv2.INTER_AREA).ravel()
        for first, second in combinations_with_replacement(gradients, 2)
    ]
    return TileLevel(detail, gradients, np.stack(products))


def invert_normal_matrix(gradient_products: np.ndarray) -> np.ndarray:
    """The float32 inverse of the regularised Gauss–Newton matrix of a `TileLevel`."""
    xx, xy, yy = (BLOCK_BASIS.T * means @ BLOCK_BASIS / len(BLOCK_BASIS) for means in gradient_products)
    matrix = np.block([[xx, xy], [xy, yy]]) + np.diag(FLOW_DAMPING + STIFFNESS)
    return np.linalg.inv(matrix.astype(float)).astype(np.float32)


def warp_crop(crop: Array, flow: Array, shape: tuple[int, ...], factor: int, padding_px: int = 0) -> Array:
    """`crop` includes the margin. It and the result are downsampled by `factor`.

    The result has `shape`, plus `padding_px` on each side.
    """
    height, width = shape[:2]
    # The pixels' own coordinates are the constant and the linear terms of the series.
    identity = np.zeros(flow.shape, np.float32)
    identity[:, 0, 0] = np.array([width - 1, height - 1]) / 2 + MARGIN_PX / factor
    identity[0, 0, 1], identity[1, 1, 0] = width / 2, height / 2
    row_terms = (flow / factor + identity) @ _build_legendre_basis(width, padding_px).T
    positions = _build_legendre_basis(height, padding_px) @ row_terms.transpose(1, 2, 0).reshape(
        FLOW_TERMS, -1
    )
    return ops.remap(crop, positions.reshape(len(positions), -1, 2))


@kernel
def align_crop(
    crop: Array, pyramid: list[TileLevel], inverse_hessians: list[Array], mask: Array | None = None
) -> tuple[Array, Array]:
    """Return the similarity of the aligned `crop` (uint8 RGB) to the tile, from -1 to 1, and the flow.

    `mask` is the one that `mask_pyramid` applied to `pyramid`.
    """
    luma = ops.convert_to_luma(crop)
    flow: Array = np.zeros((2, FLOW_TERMS, FLOW_TERMS), np.float32)
    for (target, gradients, _), inverse_hessian, factor, iteration_count in zip(
        pyramid, inverse_hessians, PYRAMID_FACTORS, ITERATION_COUNTS, strict=True
    ):
        source = extract_detail(luma, factor)
        level_mask = None if mask is None else ops.resize(mask, target.shape[::-1])
        row_basis, column_basis = map(_build_legendre_basis, target.shape)
        for _ in range(iteration_count):
            warped = warp_crop(source, flow, target.shape, factor)
            if level_mask is not None:
                warped = warped * level_mask
            projections = row_basis.T @ (gradients * (target - warped)) @ column_basis
            descent = projections.ravel() * (factor / target.size) - STIFFNESS * flow.ravel()
            flow = flow + (inverse_hessian @ descent[:, None]).reshape(flow.shape)
    norm = np.sqrt((target * target).sum() * (warped * warped).sum())
    return (target * warped).sum() / (norm + 1e-6), flow
