"""Image primitives for kernels: OpenCV on NumPy arrays, and the same arithmetic as ONNX nodes when traced.

Images are (height, width) or (height, width, channels), and keep their number of axes. uint8 results are
rounded and saturated. The two forms agree to within one level, and to float32 rounding.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, Final, Literal, ParamSpec

import cv2
import numpy as np

from engines.runtime.base import EngineError
from engines.runtime.device_array import Array
from engines.runtime.kernel import iterate_leaves
from engines.runtime.tracing import FLOAT, UINT8, TracedArray, convert_operand, make_constant

Parameters = ParamSpec("Parameters")
Size = tuple[int, int]
CROSS: Final = "cross"
# A rectangle's (width, height), or the 3 × 3 cross.
Window = Size | Literal["cross"]
CROSS_KERNEL = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
# A resize with more source pixels than this to each result is one matrix product, not a sum of gathers.
MAX_GATHER_TAPS = 5
WEIGHT_PROBE_COUNT = 256
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
# `cv2.remap` holds coordinates in int16.
MAX_REMAP_SIDE_PX = 32_766


def primitive(
    add_nodes: Callable[..., Any],
) -> Callable[[Callable[Parameters, Array]], Callable[Parameters, Array]]:
    """Decorate a NumPy implementation. `add_nodes` takes its place if a positional argument is traced."""

    def decorate(function: Callable[Parameters, Array]) -> Callable[Parameters, Array]:
        @wraps(function)
        def dispatch(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Array:
            if any(isinstance(leaf, TracedArray) for leaf in iterate_leaves(args)):
                return add_nodes(*args, **kwargs)
            return function(*args, **kwargs)

        return dispatch

    return decorate


def _restore_channels(result: np.ndarray, image: np.ndarray) -> np.ndarray:
    """OpenCV drops the axis of a single channel."""
    return result.reshape(*result.shape[:2], *image.shape[2:])


def _get_depth(dtype: Any) -> int:
    return -1 if dtype is None else cv2.CV_8U if dtype == np.uint8 else cv2.CV_32F


def _convert_result(values: Array, dtype: Any) -> Array:
    return saturate(values) if dtype == np.uint8 else values.astype(FLOAT)


def _split_planes(image: TracedArray) -> TracedArray:
    """Return float32 (channels, 1, height, width)."""
    planes = image if image.ndim == 2 or image.shape[2] == 1 else image.transpose(2, 0, 1)
    return planes.astype(FLOAT).reshape(-1, 1, *image.shape[:2])


def _merge_planes(planes: TracedArray, image: TracedArray) -> TracedArray:
    if len(planes) == 1:
        return planes.reshape(*planes.shape[2:], *image.shape[2:])
    return planes.reshape(-1, *planes.shape[2:]).transpose(1, 2, 0)


def _trace_convolutions(image: TracedArray, filters: list[Array], dtype: Any) -> TracedArray:
    """Correlate with each 2-D filter in turn, with OpenCV's default border and anchor."""
    height, width = (max(weights.shape[axis] for weights in filters) for axis in (0, 1))
    widths = [(0, 0), (0, 0), *((side // 2, (side - 1) // 2) for side in (height, width))]
    planes: Array = np.pad(_split_planes(image), widths, "reflect")
    for weights in filters:
        shape = (*planes.shape[:2], *np.subtract(planes.shape[2:], weights.shape) + 1)
        planes = planes.apply("Conv", convert_operand(weights, FLOAT)[None, None], shape=shape)
    return _convert_result(_merge_planes(planes, image), dtype or image.dtype)


@primitive(lambda values: values.astype(FLOAT).clip(0, 255).apply("Round", dtype=UINT8))
def saturate(values: Array) -> Array:
    """Round float32 `values` to uint8."""
    return cv2.add(values, np.zeros(4), dtype=cv2.CV_8U).reshape(values.shape)


def _trace_gaussian_blur(image: TracedArray, size: int, sigma: float) -> TracedArray:
    size = size or round(sigma * (6 if image.dtype == np.uint8 else 8) + 1) | 1
    weights = cv2.getGaussianKernel(size, sigma)
    return _trace_convolutions(image, [weights, weights.T], None)


@primitive(_trace_gaussian_blur)
def blur_gaussian(image: Array, size: int, sigma: float) -> Array:
    """Either of `size` and `sigma` may be 0, to be derived from the other as OpenCV does."""
    return _restore_channels(cv2.GaussianBlur(image, (size, size), sigma), image)


def _trace_box_blur(image: TracedArray, size: Size, dtype: Any = None) -> TracedArray:
    width, height = size
    return _trace_convolutions(
        image, [np.full((height, 1), 1 / height), np.full((1, width), 1 / width)], dtype
    )


@primitive(_trace_box_blur)
def blur_box(image: Array, size: Size, dtype: Any = None) -> Array:
    return _restore_channels(cv2.boxFilter(image, _get_depth(dtype), size), image)


def _trace_correlation(image: TracedArray, weights: Array, dtype: Any = None) -> TracedArray:
    if not isinstance(weights, TracedArray):
        return _trace_convolutions(image, [weights], dtype)
    # TensorRT fuses this sum into one pointwise layer.
    widths = [(side // 2, (side - 1) // 2) for side in weights.shape] + [(0, 0)] * (image.ndim - 2)
    padded: Array = np.pad(image.astype(FLOAT), widths, "reflect")
    height, width = image.shape[:2]
    first, *others = (
        weights[y, x] * padded[y : y + height, x : x + width] for y, x in np.ndindex(weights.shape)
    )
    return _convert_result(sum(others, first), dtype or image.dtype)


@primitive(_trace_correlation)
def correlate(image: Array, weights: Array, dtype: Any = None) -> Array:
    """`cv2.filter2D`. The 2-D `weights` may be a kernel's input, which costs a node for each."""
    return _restore_channels(cv2.filter2D(image, _get_depth(dtype), weights), image)


def _trace_dilation(image: TracedArray, window: Window) -> TracedArray:
    def pool_maxima(planes: TracedArray, height: int, width: int) -> TracedArray:
        pads = [height // 2, width // 2, (height - 1) // 2, (width - 1) // 2]
        return (
            planes.apply("MaxPool", kernel_shape=[height, width], pads=pads) if height * width > 1 else planes
        )

    planes = _split_planes(image)
    if window == CROSS:
        maxima: Array = np.maximum(pool_maxima(planes, 3, 1), pool_maxima(planes, 1, 3))
    else:
        maxima = pool_maxima(pool_maxima(planes, int(window[1]), 1), 1, int(window[0]))
    merged = _merge_planes(maxima, image)
    return TracedArray(image.trace, merged.name, image.shape, image.dtype)


def _trace_erosion(image: TracedArray, window: Window) -> TracedArray:
    return _trace_dilation(image.apply("Neg"), window).apply("Neg")


def _get_structuring_element(window: Window) -> np.ndarray:
    return CROSS_KERNEL if window == CROSS else np.ones(window[::-1], np.uint8)  # type: ignore[arg-type]


@primitive(_trace_dilation)
def dilate(image: Array, window: Window) -> Array:
    """`image` is uint8 or float32."""
    return _restore_channels(cv2.dilate(image, _get_structuring_element(window)), image)


@primitive(_trace_erosion)
def erode(image: Array, window: Window) -> Array:
    return _restore_channels(cv2.erode(image, _get_structuring_element(window)), image)


def _compute_resize_weights(length: int, new_length: int, interpolation: int) -> np.ndarray:
    """Return the (new_length, length) weights of `cv2.resize` along one axis, from its impulse responses."""
    responses = []
    for start in range(0, length, WEIGHT_PROBE_COUNT):
        impulses = np.eye(length, min(WEIGHT_PROBE_COUNT, length - start), -start, np.float32)
        responses.append(cv2.resize(impulses, (impulses.shape[1], new_length), interpolation=interpolation))
    return np.hstack(responses)


def _trace_axis_resize(image: Array, axis: int, new_length: int, interpolation: int) -> Array:
    if image.shape[axis] == new_length:
        return image
    weights = _compute_resize_weights(image.shape[axis], new_length, interpolation)
    tap_count = int(np.count_nonzero(weights, axis=1).max())
    trailing_axes = (1,) * (image.ndim - 1 - axis)
    if interpolation == cv2.INTER_AREA and image.shape[axis] % new_length == 0:
        return image.reshape(*image.shape[:axis], new_length, -1, *image.shape[axis + 1 :]).mean(axis + 1)
    if tap_count > MAX_GATHER_TAPS:
        return np.moveaxis(np.moveaxis(image, axis, -1) @ weights.T, -1, axis)
    indices = np.argsort(weights == 0, axis=1, kind="stable")[:, :tap_count]
    tap_weights = np.take_along_axis(weights, indices, 1)
    first, *others = (
        image.take(indices[:, tap], axis) * tap_weights[:, tap].reshape(-1, *trailing_axes)
        for tap in range(tap_count)
    )
    return sum(others, first)


def _trace_resize(image: TracedArray, size: Size, interpolation: int = cv2.INTER_LINEAR) -> TracedArray:
    shape = (size[1], size[0], *image.shape[2:])
    if shape == image.shape:
        return image
    if interpolation == cv2.INTER_LINEAR:
        planes = _split_planes(image)
        sizes = np.array([*planes.shape[:2], size[1], size[0]], np.int64)
        unused = np.empty(0, np.float32)
        resized = _merge_planes(
            planes.apply("Resize", unused, unused, sizes, shape=sizes, mode="linear"), image
        )
    else:
        resized = _trace_axis_resize(image.astype(FLOAT), 0, size[1], interpolation)
        resized = _trace_axis_resize(resized, 1, size[0], interpolation)
    return _convert_result(resized, image.dtype)


@primitive(_trace_resize)
def resize(image: Array, size: Size, interpolation: int = cv2.INTER_LINEAR) -> Array:
    """`size` is (width, height). `cv2.INTER_AREA` is for reducing both sides."""
    return _restore_channels(cv2.resize(image, size, interpolation=interpolation), image)


def _trace_remap(image: TracedArray, positions: Array, interpolation: int = cv2.INTER_LINEAR) -> TracedArray:
    # GridSample's coordinates run from -1 to 1 between the image's outer edges.
    step = 2 / np.array(image.shape[1::-1], np.float32)
    grid = convert_operand(positions * step + (step / 2 - 1), FLOAT)[None]
    planes = _split_planes(image).reshape(1, -1, *image.shape[:2])
    mode = {cv2.INTER_LINEAR: "bilinear", cv2.INTER_CUBIC: "bicubic", cv2.INTER_NEAREST: "nearest"}[
        interpolation
    ]
    shape = (*planes.shape[:2], *positions.shape[:2])
    sampled = planes.apply("GridSample", grid, shape=shape, mode=mode, padding_mode="border", align_corners=0)
    return _convert_result(_merge_planes(sampled.reshape(-1, 1, *shape[2:]), image), image.dtype)


@primitive(_trace_remap)
def remap(image: Array, positions: Array, interpolation: int = cv2.INTER_LINEAR) -> Array:
    """Sample `image` at the (rows, columns, 2) float32 `positions`, as (x, y). The border is replicated."""
    if max(*image.shape, *positions.shape) > MAX_REMAP_SIDE_PX:
        raise EngineError(f"Can't resample a side of over {MAX_REMAP_SIDE_PX:,} pixels. Lower the dpi.")
    sampled = cv2.remap(image, positions, None, interpolation, borderMode=cv2.BORDER_REPLICATE)
    return _restore_channels(sampled, image)


def _trace_look_up(image: TracedArray, table: Array) -> TracedArray:
    return (table if isinstance(table, TracedArray) else make_constant(image.trace, table)).take(image)


@primitive(_trace_look_up)
def look_up(image: Array, table: Array) -> Array:
    """Map a uint8 `image` through a `table` of 256 values."""
    return cv2.LUT(image, table).reshape(image.shape)


def _trace_transform(image: Array, matrix: Array) -> TracedArray:
    channel_count = image.shape[2]
    result = image @ matrix[:, :channel_count].T
    if matrix.shape[1] > channel_count:
        result = result + matrix[:, channel_count]
    return _convert_result(result, image.dtype)


@primitive(_trace_transform)
def transform(image: Array, matrix: Array) -> Array:
    """Multiply each pixel of a 3-D `image` by `matrix`, which may have an extra column of offsets."""
    return cv2.transform(image, matrix).reshape(*image.shape[:2], len(matrix))


@primitive(lambda image: saturate(image @ LUMA_WEIGHTS))
def convert_to_luma(image: Array) -> Array:
    """Return the (height, width) luma of a uint8 RGB `image`."""
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def _trace_weighted_sum(
    first: Array, first_weight: Any, second: Array, second_weight: Any, offset: Any = 0, dtype: Any = None
) -> TracedArray:
    values = first.astype(FLOAT) * first_weight + second.astype(FLOAT) * second_weight + offset
    return _convert_result(values, dtype or first.dtype)


@primitive(_trace_weighted_sum)
def add_weighted(
    first: Array, first_weight: Any, second: Array, second_weight: Any, offset: Any = 0, dtype: Any = None
) -> Array:
    """The weights and `offset` are scalars."""
    total = cv2.addWeighted(
        first, float(first_weight), second, float(second_weight), float(offset), dtype=_get_depth(dtype)
    )
    return total.reshape(first.shape)


def _trace_product(first: Array, second: Array, scale: float = 1, dtype: Any = None) -> TracedArray:
    product = first.astype(FLOAT) * second
    return _convert_result(product if scale == 1 else product * scale, dtype or first.dtype)


@primitive(_trace_product)
def multiply(first: Array, second: Array, scale: float = 1, dtype: Any = None) -> Array:
    return cv2.multiply(first, second, scale=scale, dtype=_get_depth(dtype)).reshape(first.shape)


def _trace_selection(mask: Array, inside: Array, outside: Array) -> TracedArray:
    return np.where((mask > 0).reshape(*mask.shape, *(1,) * (inside.ndim - 2)), inside, outside)  # type: ignore[return-value]


@primitive(_trace_selection)
def select_by_mask(mask: Array, inside: Array, outside: Array) -> Array:
    """Return the image `inside` where the 2-D uint8 `mask` is not 0, and the image `outside` elsewhere."""
    return cv2.copyTo(inside, mask, outside.copy()).reshape(inside.shape)


@primitive(lambda image: [image[..., channel] for channel in range(image.shape[2])])
def split_channels(image: Array) -> list[Array]:
    return list(cv2.split(image))


@primitive(lambda planes: np.stack(planes, 2))
def merge_channels(planes: list[Array]) -> Array:
    return cv2.merge(planes).reshape(*planes[0].shape, len(planes))


def _trace_edge_padding(image: Array, size: Size) -> Array:
    widths = [(0, size[1] - image.shape[0]), (0, size[0] - image.shape[1])] + [(0, 0)] * (image.ndim - 2)
    return np.pad(image, widths, "edge")


@primitive(_trace_edge_padding)
def extend_edges(image: Array, size: Size) -> Array:
    """Replicate the last row and column, up to `size` as (width, height)."""
    bottom, right = size[1] - image.shape[0], size[0] - image.shape[1]
    return _restore_channels(cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_REPLICATE), image)
