"""Random fields and shapes shared by the simulator's modules. A `size` is (width, height) in pixels."""

import cv2
import numpy as np

Rng = np.random.Generator
Size = tuple[int, int]  # width, height
Box = tuple[int, int, int, int]  # left, top, right, bottom; half-open
MM_PER_INCH = 25.4
GAMMA = 2.2
# Thin shapes are drawn at this multiple of the resolution, and then reduced.
SUPERSAMPLING = 3


def draw_log_uniform(rng: Rng, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw_smooth_noise(rng: Rng, size: Size, across_px: float, along_px: float | None = None) -> np.ndarray:
    """Return (height, width) float32 noise of about unit variance.

    Its features are `across_px` wide and `along_px` long; `along_px` defaults to `across_px`.
    """
    width, height = size
    grid_shape = (int(height / (along_px or across_px)) + 2, int(width / across_px) + 2)
    return cv2.resize(rng.standard_normal(grid_shape, np.float32), size, interpolation=cv2.INTER_CUBIC)


def draw_noise_profile(rng: Rng, length_px: int, feature_px: float) -> np.ndarray:
    """Return (length_px,) float32 smooth noise of about unit variance."""
    return draw_smooth_noise(rng, (length_px, 1), feature_px)[0]


def blur_image(image: np.ndarray, sigma_px: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), max(sigma_px, 0.05)).reshape(image.shape)


def draw_ragged_radius(rng: Rng, size: Size, raggedness: float) -> np.ndarray:
    """Return the (height, width) float32 distance from the centre, scaled to 1 on a random outline."""
    x = np.linspace(-1, 1, size[0], dtype=np.float32)[None]
    y = np.linspace(-1, 1, size[1], dtype=np.float32)[:, None]
    angle = np.arctan2(y, x)
    harmonics = sum(rng.normal() / n * np.cos(n * angle + rng.uniform(0, 7)) for n in range(2, 7))
    return (np.hypot(x, y) / np.clip(0.72 * (1 + raggedness * harmonics), 0.25, 0.95)).astype(np.float32)


def draw_blob(rng: Rng, size: Size, edge_px: float = 1.0) -> np.ndarray:
    """Return the (height, width) float32 coverage, 0 to 1, of a random blob with an `edge_px` wide edge."""
    radius = draw_ragged_radius(rng, size, rng.uniform(0.03, 0.35))
    return np.clip((1 - radius) * min(size) * 0.36 / edge_px + 0.5, 0, 1)


def draw_stroke(size: Size, points: np.ndarray, width_px: float) -> np.ndarray:
    """Return the (height, width) float32 coverage of a polyline through the (n, 2) `points` (x, y).

    It is supersampled, so `width_px` may be below 1.
    """
    supersampled = np.zeros((size[1] * SUPERSAMPLING, size[0] * SUPERSAMPLING), np.uint8)
    vertices = np.round(points * SUPERSAMPLING).astype(np.int32)
    cv2.polylines(supersampled, [vertices], False, 255, max(1, round(SUPERSAMPLING * width_px)))
    return cv2.resize(supersampled, size, interpolation=cv2.INTER_AREA).astype(np.float32) / 255


def compute_bounding_box(mask: np.ndarray) -> Box:
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    return x, y, x + width, y + height
