import cv2
import numpy as np
import pytest

from engines.imaging.components import measure_components


@pytest.mark.parametrize("density", [0, 0.05, 0.4, 1])
def test_components_match_opencv_statistics(density):
    mask = (np.random.default_rng(0).random((60, 47)) < density).astype(np.uint8)
    label_count, labels, statistics, _ = cv2.connectedComponentsWithStats(mask)
    corners, sizes = statistics[1:, :2], statistics[1:, 2:4]
    boxes, areas, pixels = measure_components(mask)
    np.testing.assert_array_equal(boxes, np.hstack([corners, corners + sizes]))
    np.testing.assert_array_equal(areas, statistics[1:, cv2.CC_STAT_AREA])
    np.testing.assert_array_equal(labels[pixels], np.arange(1, label_count))
