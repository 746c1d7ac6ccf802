"""Primitives for registration, on 2-D float32 images. Each is one or two ONNX nodes."""

import cv2
import numpy as np

from engines.imaging import ops
from engines.imaging.warp import Size
from engines.runtime.device_array import Array
from engines.runtime.tracing import TracedArray


def _build_binomial_filter(size: int) -> np.ndarray:
    weights = cv2.getGaussianKernel(size, 0, cv2.CV_32F)
    return (weights * weights.T)[None, None]


def _trace_halving(image: TracedArray) -> TracedArray:
    height, width = image.shape
    padded: Array = np.pad(image.reshape(1, 1, height, width), [(0, 0), (0, 0), (2, 2), (2, 2)], "reflect")
    shape = (1, 1, (height + 1) // 2, (width + 1) // 2)
    return padded.apply("Conv", _build_binomial_filter(5), shape=shape, strides=[2, 2]).reshape(shape[2:])


@ops.primitive(_trace_halving)
def halve_image(image: Array) -> Array:
    """Blur `image` with a 5 × 5 binomial filter, and keep its even rows and columns."""
    return cv2.pyrDown(image)


def _trace_denoising(image: TracedArray) -> TracedArray:
    planes = image.reshape(1, 1, *image.shape)
    return planes.apply("Conv", _build_binomial_filter(3), pads=[1] * 4).reshape(image.shape)


@ops.primitive(_trace_denoising)
def denoise_image(image: Array) -> Array:
    """Blur `image` with a 3 × 3 binomial filter. The border is padded with zeros."""
    return cv2.GaussianBlur(image, (3, 3), 0, borderType=cv2.BORDER_CONSTANT)


def _trace_window_means(image: TracedArray, size: Size) -> TracedArray:
    width, height = size
    return (
        image.reshape(1, 1, *image.shape)
        .apply(
            "AveragePool",
            kernel_shape=[height, width],
            pads=[height // 2, width // 2] * 2,
            count_include_pad=1,
        )
        .reshape(image.shape)
    )


@ops.primitive(_trace_window_means)
def compute_window_means(image: Array, size: Size) -> Array:
    """Average `image` over a window of odd `size`, as (width, height). The border is padded with zeros."""
    return cv2.blur(image, size, borderType=cv2.BORDER_CONSTANT)
