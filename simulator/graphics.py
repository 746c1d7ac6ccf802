"""Graphics for pages. Images are (height, width, 3) uint8 RGB; patterns are (height, width) ink coverage."""

from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from simulator.random_fields import Rng, Size, draw_log_uniform, draw_smooth_noise


def find_photos(directory: Path) -> tuple[Path, ...]:
    return tuple(
        sorted(path for path in directory.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    )


@lru_cache(maxsize=400)
def load_photo(file: Path) -> np.ndarray:
    with Image.open(file) as image:
        image.thumbnail((1024, 1024))
        return np.asarray(image.convert("RGB"))


def crop_photograph(rng: Rng, size: Size, file: Path) -> np.ndarray:
    """Return a random crop of the photograph at `file`, rotated by right angles and resized to `size`."""
    photo = np.rot90(load_photo(file), int(rng.integers(4)))
    scale = min(photo.shape[1] / size[0], photo.shape[0] / size[1]) * rng.uniform(0.35, 1)
    width, height = max(1, int(size[0] * scale)), max(1, int(size[1] * scale))
    x, y = rng.integers(photo.shape[1] - width + 1), rng.integers(photo.shape[0] - height + 1)
    crop = photo[y : y + height, x : x + width]
    if rng.random() < 0.3:
        crop = crop[..., rng.permutation(3)]
    return cv2.resize(
        np.ascontiguousarray(crop), size, interpolation=cv2.INTER_AREA if scale > 1 else cv2.INTER_LINEAR
    )


def draw_colour(rng: Rng) -> tuple[int, ...]:
    if rng.random() < 0.15:
        return tuple(int(level) for level in rng.choice([0, 128, 255], 3, p=[0.45, 0.1, 0.45]))
    return tuple(int(level) for level in rng.integers(256, size=3))


def draw_procedural_image(rng: Rng, size: Size) -> np.ndarray:
    """Return coloured fractal noise under a few hard-edged shapes."""
    feature_px = draw_log_uniform(rng, 30, 300)
    persistence = rng.uniform(0.15, 0.7)
    noise_fields = [
        sum(
            draw_smooth_noise(rng, size, max(1.5, feature_px / 4**octave)) * persistence**octave
            for octave in range(3)
        )
        for _ in range(2)
    ]
    mix = np.column_stack([rng.normal(0, 25, (3, 2)) + rng.normal(0, 25, 2), rng.uniform(40, 220, 3)])
    image = np.clip(cv2.transform(cv2.merge(noise_fields), mix), 0, 255).astype(np.uint8)
    for _ in range(rng.integers(14)):
        centre = rng.uniform(0, size)
        radius_px = draw_log_uniform(rng, 2, max(3, min(size) / 2))
        width = -1 if rng.random() < 0.6 else int(rng.integers(1, 5))
        if rng.random() < 0.5:
            cv2.circle(
                image, centre.astype(int).tolist(), int(radius_px), draw_colour(rng), width, cv2.LINE_AA
            )
        else:
            corners = (centre + rng.normal(0, radius_px, (4, 2))).astype(np.int32)
            cv2.drawContours(image, [corners], 0, draw_colour(rng), width, cv2.LINE_AA)
    return image


def draw_barcode(rng: Rng, size: Size, px_per_mm: float) -> np.ndarray:
    module_px = rng.uniform(0.25, 0.8) * px_per_mm
    edges = np.cumsum(rng.integers(1, 5, size[0])) * module_px
    bars = np.searchsorted(edges, np.arange(size[0] * 4) / 4) % 2
    return np.tile(bars.reshape(-1, 4).mean(1, dtype=np.float32), (size[1], 1))


def draw_matrix_code(rng: Rng, size: Size, px_per_mm: float) -> np.ndarray:
    module_px = rng.uniform(0.45, 1.5) * px_per_mm
    modules = rng.integers(2, size=(int(size[1] / module_px) + 1, int(size[0] / module_px) + 1))
    return cv2.resize(modules.astype(np.float32), size, interpolation=cv2.INTER_AREA)


def draw_hatching(rng: Rng, size: Size, px_per_mm: float) -> np.ndarray:
    """Parallel lines, rings or a grid of dots."""
    pitch_px = draw_log_uniform(rng, 0.7, 4) * px_per_mm
    angle = rng.uniform(0, np.pi) if rng.random() < 0.6 else rng.integers(2) * np.pi / 2
    x = np.arange(size[0], dtype=np.float32)[None] - size[0] / 2
    y = np.arange(size[1], dtype=np.float32)[:, None] - size[1] / 2
    cosine, sine = float(np.cos(angle)), float(np.sin(angle))

    def get_line_distance(position: np.ndarray) -> np.ndarray:
        return np.abs(position - pitch_px * np.rint(position / pitch_px))

    distance = get_line_distance(x * cosine + y * sine)
    style = rng.random()
    if style < 0.2:
        distance = get_line_distance(np.hypot(x, y))
    elif style < 0.45:
        distance = np.hypot(distance, get_line_distance(y * cosine - x * sine))
    coverage = np.clip(rng.uniform(0.1, 0.35) * pitch_px - distance + 0.5, 0, 1)
    return coverage if rng.random() < 0.5 else coverage.round()
