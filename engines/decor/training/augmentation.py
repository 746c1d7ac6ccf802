"""Augmentation: how good prints of one decor differ from each other, and from the artwork."""

import cv2
import numpy as np

from simulator.random_fields import Rng, blur_image, draw_noise_profile, draw_smooth_noise

DENSITY_DRIFT = 0.04
STRETCH_SIGMA = 0.001
MISREGISTRATION_SIGMA_PX = 0.35
JPEG_PROBABILITY = 0.5


def apply_colour_drift(rng: Rng, pixels: np.ndarray, drift: float) -> np.ndarray:
    """Randomise the ink density and illumination of uint8 RGB. `drift` is the density's relative sigma."""
    density_gains = 1 + drift * rng.normal() + drift / 2 * rng.normal(size=3)
    illumination_gain = 1 + drift / 3 * rng.normal()
    log_levels = np.log(np.arange(1, 257) / 256)[:, None]
    table = 256 * np.exp(density_gains * log_levels) * illumination_gain - 1
    return cv2.LUT(pixels, np.clip(table + 0.5, 0, 255).astype(np.uint8)[None])


def simulate_scan(rng: Rng, artwork: np.ndarray, drift: float) -> np.ndarray:
    """Add drift, misregistration, blur, mottle, noise and JPEG artefacts to `artwork` (uint8 RGB)."""
    size = artwork.shape[1::-1]
    stretch = np.eye(2) + rng.normal(0, STRETCH_SIGMA, (2, 2))
    channels = cv2.split(apply_colour_drift(rng, artwork, drift))
    shifts = rng.normal(0, MISREGISTRATION_SIGMA_PX, (3, 2))
    warp_options = {"flags": cv2.INTER_CUBIC, "borderMode": cv2.BORDER_REFLECT}
    warped_channels = [
        cv2.warpAffine(channel.astype(np.float32), np.column_stack([stretch, shift]), size, **warp_options)
        for channel, shift in zip(channels, shifts, strict=True)
    ]
    levels = blur_image(cv2.merge(warped_channels), rng.uniform(0.5, 1.3))
    gain_error = rng.uniform(0, 0.008) * draw_smooth_noise(rng, size, rng.uniform(3, 40))
    gain_error += rng.uniform(0, 0.004) * (
        draw_noise_profile(rng, size[0], 1.5) + draw_noise_profile(rng, size[1], 4)[:, None]
    )
    noise = rng.uniform(0.7, 3) * rng.standard_normal(levels.shape, np.float32)
    scan = np.clip(levels * (1 + gain_error[..., None]) + noise + 0.5, 0, 255).astype(np.uint8)
    if rng.random() < JPEG_PROBABILITY:
        jpeg_options = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(80, 97))]
        _, encoded = cv2.imencode(".jpg", scan[..., ::-1].copy(), jpeg_options)
        scan = cv2.imdecode(encoded, cv2.IMREAD_COLOR)[..., ::-1]
    return np.ascontiguousarray(scan)
