"""Synthetic images for registration."""

import cv2
import numpy as np


def create_texture(size, feature_px=6):
    """Return smooth uint8 noise of `size`, as (width, height)."""
    noise = np.random.default_rng(0).integers(0, 256, np.array(size[::-1]) // feature_px, np.uint8)
    return cv2.resize(noise, size, interpolation=cv2.INTER_CUBIC)
