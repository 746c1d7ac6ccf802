import cv2
import numpy as np
import pytest

from calibration.colour_space import LIGHT_OF_LEVEL
from engines.checks import glyph_model
from engines.checks.glyph_comparison import GROUP_TILE_COUNT, pad_styles
from engines.checks.plate_register import unmix_sites
from engines.checks.sampling import (
    build_line_basis,
    pad_to_bucket,
    read_finite,
    remap_patches,
    sample_grey,
    sample_light,
)
from engines.runtime.base import EngineError
from engines.runtime.kernel import kernel
from tests.engines.runtime.conftest import open_gpu, trt  # noqa: F401
from tests.support.kernel_checks import assert_kernel_parity

LINE_BASIS = build_line_basis(np.arange(8))


def create_image(channel_count):
    """Odd sides, which halving crops."""
    noise = np.random.default_rng(0).integers(0, 256, (20, 30, channel_count), np.uint8)
    return np.atleast_3d(cv2.resize(noise, (151, 103)))


def create_lines(count):
    rng = np.random.default_rng(1)
    return np.dstack([rng.uniform(-5, 110, (count, 3, 2)), rng.uniform(-2, 2, (count, 3, 2))]).astype(
        np.float32
    )


@kernel
def sample_three_levels(image, lines, levels):
    return sample_light(image, lines, LINE_BASIS, levels, 3)


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("patch_count", [6, 300])
def test_sampling_agrees_between_runtimes(open_gpu, channel_count, patch_count):  # noqa: F811
    image, lines = create_image(channel_count), create_lines(patch_count)
    levels = np.arange(patch_count, dtype=np.int32) % 3
    runtime = open_gpu()
    assert_kernel_parity(runtime, sample_three_levels, image, lines, levels, tolerance=0.02)
    assert_kernel_parity(runtime, kernel(sample_grey), image, lines[..., :2].copy(), cv2.INTER_CUBIC)


def test_register_sites_agree_between_runtimes(open_gpu):  # noqa: F811
    image = create_image(3)
    corners = np.array([[0, 0], [131, 83], [40, 7]], np.int32)
    assert_kernel_parity(open_gpu(), unmix_sites, image, 255 - image, corners, 20, tolerance=0.02)


def test_all_pyramid_levels_sample_the_same_positions():
    ramp = np.add.outer(np.arange(64), 3 * np.arange(64)).astype(np.uint8)[..., None]
    lines = np.tile(np.float32([10, 20, 2, 1]), (3, 1, 1))
    light = sample_three_levels(ramp, lines, np.arange(3, dtype=np.int32))
    np.testing.assert_array_equal(light, np.tile(LIGHT_OF_LEVEL[50 + 7 * np.arange(8)], (3, 1)))


def test_patches_are_sampled_beyond_the_size_limit_of_remap():
    image = np.random.default_rng(0).integers(0, 256, (70_000, 4), np.uint8)
    positions = np.dstack(np.meshgrid(np.arange(4), np.arange(0, 70_000, 2))).astype(np.float32)
    np.testing.assert_array_equal(remap_patches(image, positions), image[::2])


def test_counts_are_padded_to_few_buckets_by_repeating_the_last_row():
    sizes = {count: len(pad_to_bucket(np.arange(count), 32)) for count in range(1025, 2049)}
    assert set(sizes.values()) == {1280, 1536, 1792, 2048}
    assert all(count <= size < 1.25 * count for count, size in sizes.items())
    assert pad_to_bucket(np.array([5, 6, 7]), 4).tolist() == [5, 6, 7, 7]


def test_each_group_of_padded_tiles_has_one_style():
    styles = np.repeat([0, 2, 3], [1, 2 * GROUP_TILE_COUNT, GROUP_TILE_COUNT + 1])
    padded = pad_styles(np.arange(len(styles)), styles)
    assert set(padded) == set(range(len(styles)))
    assert [set(group) for group in styles[padded].reshape(-1, GROUP_TILE_COUNT)] == [{0}, {2}, {2}, {3}, {3}]


def test_alignment_recovers_a_shift_and_masks_the_edge_that_it_lacks():
    rows, columns = np.mgrid[:22, :16].astype(np.float32)
    expected, scan = (
        np.exp(-((columns - 8 - x) ** 2 + (rows - 11 - y) ** 2) / 8)[None] for x, y in ((0, 0), (1.2, -0.3))
    )
    aligned, inside = glyph_model.align_tiles(expected, scan, np.ones_like(scan), 2)
    np.testing.assert_allclose(aligned, expected, atol=0.02)
    assert inside[0].all(0).tolist() == [True] * 15 + [False]


def test_a_statistic_that_is_not_finite_raises():
    with pytest.raises(EngineError, match="not finite"):
        read_finite(np.zeros(2), np.array([1, np.nan]))
