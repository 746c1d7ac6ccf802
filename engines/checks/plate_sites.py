"""Choosing the tiles of a page on which plate register is measured."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import combinations

import numpy as np

from engines.checks.cell_pooling import average_cells
from engines.checks.plate_model import SAMPLE_PITCH_MM, unmix_planes
from engines.imaging import ops
from engines.imaging.warp import Size
from engines.runtime.device_array import Array, all_to_host
from engines.runtime.kernel import kernel

MAX_SITE_COUNT = 32
MIN_SITE_COUNT = 3
SITE_PITCH_MM = 4.0
SITE_SAMPLES = round(SITE_PITCH_MM / SAMPLE_PITCH_MM)
CENTRAL_DIFFERENCE = np.array([[-0.5, 0, 0.5]], np.float32)
# Mean squared density step between neighbouring samples, below which a site has no usable edge.
MIN_EDGE_ENERGY = 1.5e-3


@dataclass(frozen=True)
class RegisterSites:
    """`centres` is (site_count, 2), as fractions of the page's size. `neutral` if no edge is coloured."""

    centres: np.ndarray
    neutral: bool


def measure_edge_energy(plane: Array) -> Array:
    """Return (4, rows, columns): each site's energy in edges that rise and fall in x, and in y."""
    energies = []
    for weights in (CENTRAL_DIFFERENCE, CENTRAL_DIFFERENCE.T):
        slope = ops.correlate(plane, weights)
        total, balance = (average_cells(slope * factor, SITE_SAMPLES) for factor in (slope, np.abs(slope)))
        energies += [(total + balance) / 2, (total - balance) / 2]
    return np.stack(energies)


@kernel
def measure_sites(rendered: Array, grid_size: Size) -> tuple[Array, Array]:
    """Return the edge energies between each pair of plates, (3, 4, rows, columns), and those of black."""
    size = grid_size[0] * SITE_SAMPLES, grid_size[1] * SITE_SAMPLES
    samples = ops.resize(ops.blur_gaussian(rendered, 5, 0), size)
    planes = ops.split_channels(unmix_planes(samples))
    chroma = [measure_edge_energy(first - second) for first, second in combinations(planes, 2)]
    return np.stack(chroma), measure_edge_energy(reduce(np.minimum, planes))


def select_strongest(energies: np.ndarray) -> np.ndarray:
    """Return the flat indices of the best sites by each criterion, except those at the page's edge."""
    flat = np.pad(energies[:, 1:-1, 1:-1], ((0, 0), (1, 1), (1, 1))).reshape(len(energies), -1)
    count = min(MAX_SITE_COUNT // len(energies), flat.shape[1] - 1)
    strongest = np.argpartition(-flat, count, axis=1)[:, :count]
    return np.unique(strongest[np.take_along_axis(flat, strongest, 1) > MIN_EDGE_ENERGY])


def select_register_sites(
    rendered: Array, px_per_mm: float, find_usable: Callable[[np.ndarray], np.ndarray] | None = None
) -> RegisterSites | None:
    """Choose edges of both polarities between each pair of plates, so that ink spread cancels.

    `find_usable` returns a bool for each of (n, 2) centres. Returns None if `rendered` has one channel.
    """
    if rendered.shape[2] != 3:
        return None
    grid_size = (np.array(rendered.shape[1::-1]) / (SITE_PITCH_MM * px_per_mm)).round().astype(int).clip(3)
    chroma, grey = all_to_host(*measure_sites(rendered, tuple(grid_size.tolist())))
    centres = (np.argwhere(np.ones(grid_size[::-1]))[:, ::-1] + 0.5) / grid_size
    if find_usable:
        is_usable = find_usable(centres).reshape(grid_size[::-1])
        chroma, grey = chroma * is_usable, grey * is_usable
    sites = select_strongest(np.concatenate([*chroma, np.minimum(grey, np.max(chroma, axis=0))]))
    neutral = len(sites) < MIN_SITE_COUNT
    return RegisterSites(centres[select_strongest(grey) if neutral else sites], neutral)
