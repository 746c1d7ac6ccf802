"""Registration's own primitives agree between OpenCV and their ONNX nodes."""

import numpy as np
import pytest

from engines.imaging.warp import resize_points
from engines.registration.coarse_search import correlate_shifted
from engines.registration.filters import compute_window_means, denoise_image, halve_image
from engines.registration.pyramid import convert_to_grey
from engines.runtime.kernel import kernel
from tests.support.kernel_checks import assert_kernel_parity


@kernel
def apply_primitives(image):
    grey = convert_to_grey(image)
    planes = image.astype(np.float32).transpose(2, 0, 1)
    plane = planes[0]
    return (
        grey,
        convert_to_grey(image[..., :1]),
        halve_image(plane),
        denoise_image(plane),
        compute_window_means(plane, (3, 9)),
        resize_points(image[..., :2].astype(np.float32), (97, len(image))),
        correlate_shifted(planes[1:], plane, 3),
    )


@pytest.mark.parametrize("shape", [(24, 30, 3), (25, 31, 3)])
def test_primitives_agree(open_gpu, shape):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    assert_kernel_parity(open_gpu(), apply_primitives, image, tolerance=1e-5)
