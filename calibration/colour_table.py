"""The look-up table from artwork colours (RGB or CMYK) to the scanner levels of their print."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import cv2
import numpy as np

from calibration.colour_space import compute_delta_e, convert_to_light
from calibration.errors import InputError

NODES_BY_CHANNELS = {3: 33, 4: 13}
MAX_COLOUR_COUNT = 1500
COLOUR_BIN_LEVELS = 4
# A pixel is inside a patch if the artwork's range of levels in this window is at most this.
UNIFORM_WINDOW_PX = 7
MAX_UNIFORM_RANGE_LEVELS = 12
# By channel count: the limit for the 90th percentile of the distance from any colour to the nearest one on
# the chart, as a fraction of 255.
MAX_COLOUR_GAP = {3: 0.25, 4: 0.36}
GAP_LATTICE_NODE_COUNT = 7
MAX_MEAN_DELTA_E = 6
MIN_WHITE_LEVEL = 100
# A colour's smoothing is BASE_SMOOTHING + NOISE_SMOOTHING / its pixel count.
BASE_SMOOTHING = 2e-3
NOISE_SMOOTHING = 0.1
FOLD_COUNT = 5


@dataclass(frozen=True)
class ColourTable:
    """`nodes` is float32 scanner levels, with an axis for each artwork channel and then the scanner's."""

    nodes: np.ndarray

    @cached_property
    def mosaic(self) -> np.ndarray:
        """The table as a uint8 image of its slices along the first two axes, which run in x and y.

        There is a row of slices for each level of the third channel, and a column for each node of a fourth.
        `cv2.remap` is fastest inside the border and on four channels, so the image is padded accordingly.
        """
        node_count, output_count = len(self.nodes), self.nodes.shape[-1]
        nodes = self.nodes.reshape(*self.nodes.shape[:3], -1, output_count).transpose(2, 1, 3, 0, 4)
        nodes = np.pad(nodes, [(0, 0)] * 4 + [(0, output_count == 3)]).astype(np.float32)
        lower_nodes, fractions = locate_levels(node_count)
        slices = nodes[lower_nodes] + np.diff(nodes, axis=0)[lower_nodes] * fractions.reshape(-1, 1, 1, 1, 1)
        image = slices.round().clip(0, 255).astype(np.uint8).reshape(256 * node_count, -1, nodes.shape[-1])
        return np.pad(image, ((0, 2), (0, 2), (0, 0)), "edge")

    def apply(self, artwork: np.ndarray) -> np.ndarray:
        """Map uint8 (rows, columns, channels) `artwork` to uint8 scanner levels, multilinearly."""
        return sample_mosaic(artwork, self.mosaic)


def locate_levels(node_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the node below each of the 256 levels, and the float32 fraction to the next."""
    positions = np.linspace(0, node_count - 1, 256)
    lower_nodes = np.minimum(positions.astype(int), node_count - 2)
    return lower_nodes, (positions - lower_nodes).astype(np.float32)


def sample_mosaic(artwork: np.ndarray, mosaic: np.ndarray) -> np.ndarray:
    """`ColourTable.apply`, from the table's `mosaic`."""
    if artwork.shape[2] == 1:
        grey_table = sample_mosaic(np.arange(256, dtype=np.uint8).repeat(3).reshape(1, 256, 3), mosaic)
        return np.atleast_3d(cv2.LUT(cv2.merge([artwork] * grey_table.shape[2]), grey_table))
    node_count = len(mosaic) // 256
    nodes_per_level = (node_count - 1) / 255
    first, second, third, *fourth = cv2.split(artwork)
    x = first * np.float32(nodes_per_level)
    y = cv2.addWeighted(second, nodes_per_level, third, node_count, 0, dtype=cv2.CV_32F)
    if fourth:
        lower_nodes, fractions = locate_levels(node_count)
        x += cv2.LUT(fourth[0], (lower_nodes * node_count).astype(np.float32))
        weights = cv2.LUT(fourth[0], fractions)
        lower, upper = (cv2.remap(mosaic, columns, y, cv2.INTER_LINEAR) for columns in (x, x + node_count))
        levels = cv2.blendLinear(lower, upper, 1 - weights, weights)
    else:
        levels = cv2.remap(mosaic, x, y, cv2.INTER_LINEAR)
    return cv2.cvtColor(levels, cv2.COLOR_RGBA2RGB) if levels.ndim == 3 else levels[..., None]


def build_lattice(node_count: int, channel_count: int) -> np.ndarray:
    """Return a regular grid of colours from 0 to 255, as (node_count ** channel_count, channel_count)."""
    return np.array(list(product(np.linspace(0, 255, node_count), repeat=channel_count)))


def compute_spline_features(colours: np.ndarray) -> np.ndarray:
    """Scale `colours` to [0, 1]. RGB also gets max(R, G, B), as black generation bends at the grey axis."""
    return (np.column_stack([colours, colours.max(1)]) if colours.shape[1] == 3 else colours) / 255


def group_by_colour(
    artwork: np.ndarray, scan: np.ndarray, bin_levels: int, max_group_count: int
) -> tuple[np.ndarray, ...]:
    """Group pixels by artwork colour, in bins that widen until there are at most `max_group_count`.

    Both arrays are (pixel_count, channels) integers from 0 to 255. Returns each group's mean artwork
    colour, median scan colour and pixel count.
    """
    while True:
        keys = (artwork // bin_levels).astype(np.int64) @ 256 ** np.arange(artwork.shape[1])
        _, groups, counts = np.unique(keys, return_inverse=True, return_counts=True)
        if len(counts) <= max_group_count:
            break
        bin_levels += max(1, bin_levels // 3)
    median_indices = np.cumsum(counts) - counts // 2 - 1
    means = np.column_stack([np.bincount(groups, channel) / counts for channel in artwork.T])
    medians = np.column_stack([np.sort(groups * 256 + channel)[median_indices] % 256 for channel in scan.T])
    return means, medians, counts


def fit_spline(
    colours: np.ndarray, scan_levels: np.ndarray, smoothing: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a thin-plate spline from (n, channels) artwork colours to scanner levels."""
    # Imported here: the import takes half a second, and most runs only apply a table.
    from scipy.interpolate import RBFInterpolator

    spline = RBFInterpolator(compute_spline_features(colours), scan_levels, smoothing=smoothing, degree=1)
    return lambda queries: spline(compute_spline_features(queries)).clip(0, 255)


def fit_colour_table(
    colours: np.ndarray, scan_levels: np.ndarray, smoothing: np.ndarray, node_count: int
) -> ColourTable:
    """Fit a table with `node_count` nodes per axis from `colours` to `scan_levels`, both (n, channels).

    `smoothing` is (n,): the larger a colour's value, the further the table may deviate from that colour.
    """
    channel_count = colours.shape[1]
    nodes = fit_spline(colours, scan_levels, smoothing)(build_lattice(node_count, channel_count))
    return ColourTable(nodes.reshape(*[node_count] * channel_count, -1).astype(np.float32))


@dataclass(frozen=True)
class ChartFit:
    """A table, its mean ΔE76 on the chart, and the arguments of `fit_colour_table` that produced it."""

    table: ColourTable
    mean_delta_e: float
    colours: np.ndarray
    scan_levels: np.ndarray
    smoothing: np.ndarray

    def predict_out_of_fold(self) -> np.ndarray:
        """Return each colour's out-of-fold scanner levels, since the error on fitted patches is too low."""
        predicted = np.empty(self.scan_levels.shape)
        folds = np.arange(len(self.colours)) % FOLD_COUNT
        for fold in range(FOLD_COUNT):
            held_out = folds == fold
            spline = fit_spline(
                self.colours[~held_out], self.scan_levels[~held_out], self.smoothing[~held_out]
            )
            predicted[held_out] = spline(self.colours[held_out])
        return predicted


def fit_chart(artwork: np.ndarray, scan: np.ndarray, valid_mask: np.ndarray, scan_name: str) -> ChartFit:
    """Fit a table to a flat-fielded `scan` that is registered to `artwork`.

    Both are uint8 (rows, columns, channels). `valid_mask` is (rows, columns), and 0 off the sheet.
    """
    artwork = np.repeat(artwork, 3, 2) if artwork.shape[2] == 1 else artwork
    channel_count = artwork.shape[2]
    window = np.ones((UNIFORM_WINDOW_PX, UNIFORM_WINDOW_PX), np.uint8)
    local_range = cv2.morphologyEx(artwork, cv2.MORPH_GRADIENT, window).max(2)
    uniform = (local_range <= MAX_UNIFORM_RANGE_LEVELS) & (valid_mask > 0)
    remedy = "Print a chart with a few hundred patches of all hues, light and dark, each 4 mm or more."
    if not uniform.any():
        raise InputError(f"{scan_name} has no uniform patches. {remedy}")
    colours, scan_levels, counts = group_by_colour(
        artwork[uniform], scan[uniform], COLOUR_BIN_LEVELS, MAX_COLOUR_COUNT
    )
    probes = build_lattice(GAP_LATTICE_NODE_COUNT, channel_count)
    gaps = np.array([np.linalg.norm(colours - probe, axis=1).min() for probe in probes]) / 255
    if np.percentile(gaps, 90) > MAX_COLOUR_GAP[channel_count]:
        raise InputError(f"{scan_name} has too narrow a range of colours ({len(colours)} in all). {remedy}")
    if scan_levels.max() < MIN_WHITE_LEVEL:
        raise InputError(
            f"{scan_name} is too dark: its brightest level is {scan_levels.max()}, below {MIN_WHITE_LEVEL}. "
            "Check the lamp, and use the flat-field's exposure."
        )
    smoothing = BASE_SMOOTHING + NOISE_SMOOTHING / counts
    table = fit_colour_table(colours, scan_levels, smoothing, NODES_BY_CHANNELS[channel_count])
    predicted = table.apply(colours.round().astype(np.uint8)[None])
    mean_delta_e = float(
        compute_delta_e(
            convert_to_light(predicted), convert_to_light(scan_levels.astype(np.uint8)[None])
        ).mean()
    )
    if mean_delta_e > MAX_MEAN_DELTA_E:
        raise InputError(
            f"{scan_name} doesn't follow its artwork: the fit's mean ΔE76 is {mean_delta_e:.1f}, above "
            f"{MAX_MEAN_DELTA_E}. Scan a clean print of this chart."
        )
    return ChartFit(table, mean_delta_e, colours, scan_levels, smoothing)
