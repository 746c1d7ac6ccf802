"""Procedural decor artwork in six styles. Each generator returns a (height, width, 3) uint8 RGB image."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from simulator.graphics import crop_photograph, draw_colour
from simulator.random_fields import Rng, Size, blur_image, draw_log_uniform, draw_smooth_noise

BLEND_PX = 48
MOTIF_SIZE_PX = 384


def draw_fractal_noise(
    rng: Rng, size: Size, across_px: float, along_px: float, persistence: float
) -> np.ndarray:
    """Return (height, width) fractal noise. Each octave has `persistence` times the previous amplitude."""
    octaves = range(int(np.log2(across_px / 2)))
    return np.sum(
        [
            persistence**octave * draw_smooth_noise(rng, size, across_px / 2**octave, along_px / 2**octave)
            for octave in octaves
        ],
        0,
    )


def colourise_shade(rng: Rng, shade: np.ndarray, dark: np.ndarray, light: np.ndarray) -> np.ndarray:
    """Map `shade` from the `dark` colour at 0 to the `light` colour at 1, and add a slowly varying tint."""
    tint = draw_smooth_noise(rng, shade.shape[::-1], 200)[..., None] * rng.normal(0, 4, 3)
    return np.clip(dark + shade[..., None] * (light - dark) + tint, 0, 255).astype(np.uint8)


def draw_wood(rng: Rng, size: Size) -> np.ndarray:
    y, x = np.mgrid[: size[1], : size[0]].astype(np.float32)
    rings = x + 60 * draw_fractal_noise(rng, size, 300, 900, 0.35)
    knots = np.zeros_like(x)
    for _ in range(1 + x.size // 600_000):
        knot_distance = np.hypot(
            x - rng.uniform(0, size[0]), (y - rng.uniform(0, size[1])) / 1.6
        ) / rng.uniform(15, 40)
        rings += 150 / (1 + knot_distance**2 / 6)
        knots += 0.5 / (1 + knot_distance**4)
    late_wood = blur_image((rings / rng.uniform(30, 70) % 1) ** 3, 1.5)
    pores = np.maximum(draw_smooth_noise(rng, size, 4, 25) - 1.3, 0)
    shade = 0.8 - 0.3 * late_wood - 0.2 * pores - knots + 0.05 * draw_fractal_noise(rng, size, 64, 500, 0.8)
    light = np.array([225, 185, 135]) * rng.uniform(0.7, 1.05)
    return colourise_shade(rng, shade, light * [0.45, 0.33, 0.25], light)


def draw_marble(rng: Rng, size: Size) -> np.ndarray:
    veins = np.exp(-np.abs(draw_fractal_noise(rng, size, 400, 400, 0.55)) / 0.06)
    shade = 0.85 - 0.45 * veins + 0.05 * draw_fractal_noise(rng, size, 200, 200, 0.7)
    return colourise_shade(rng, shade, rng.uniform(50, 90, 3), rng.uniform(205, 230, 3))


def draw_granite(rng: Rng, size: Size) -> np.ndarray:
    crystals = np.tanh(2 * draw_fractal_noise(rng, size, 24, 24, 0.8))
    shade = 0.55 + 0.27 * crystals + 0.09 * draw_fractal_noise(rng, size, 12, 12, 0.9)
    return colourise_shade(rng, shade, rng.uniform(20, 45, 3), rng.uniform(190, 230, 3))


def draw_terrazzo(rng: Rng, size: Size) -> np.ndarray:
    image = colourise_shade(
        rng, 0.8 + 0.05 * draw_fractal_noise(rng, size, 32, 32, 0.9), np.zeros(3), rng.uniform(200, 250, 3)
    )
    colours = np.array([draw_colour(rng) for _ in range(5)])
    for _ in range(size[0] * size[1] // 900):
        corners = rng.uniform(0, size) + rng.normal(0, draw_log_uniform(rng, 3, 16), (6, 2))
        colour = colours[rng.integers(5)] + rng.normal(0, 12)
        cv2.fillConvexPoly(image, cv2.convexHull(corners.astype(np.int32)), list(colour), cv2.LINE_AA)
    return image


def draw_linen(rng: Rng, size: Size) -> np.ndarray:
    y, x = np.mgrid[: size[1], : size[0]].astype(np.float32) * 2 * np.pi / rng.uniform(9, 16)
    slubs = draw_smooth_noise(rng, size, 8, 150) + draw_smooth_noise(rng, size, 150, 8)
    shade = 0.65 + 0.15 * np.sin(x + slubs / 2) * np.sin(y) + 0.07 * slubs
    return colourise_shade(rng, shade, rng.uniform(40, 90, 3), rng.uniform(170, 240, 3))


def draw_wallpaper(rng: Rng, size: Size) -> np.ndarray:
    """One motif on a plain background, repeated exactly. `size` is rounded down to whole motifs."""
    motif = np.full((MOTIF_SIZE_PX, MOTIF_SIZE_PX, 3), rng.uniform(170, 240, 3), np.uint8)
    for _ in range(9):
        centre = rng.integers(90, 294, 2).tolist()
        axes = rng.integers(8, 70, 2).tolist()
        thickness = int(rng.choice([-1, 3, 6]))
        cv2.ellipse(
            motif, centre, axes, rng.uniform(0, 180), 0, 360, draw_colour(rng), thickness, cv2.LINE_AA
        )
    return np.tile(motif, (max(1, size[1] // MOTIF_SIZE_PX), max(1, size[0] // MOTIF_SIZE_PX), 1))


STYLES: dict[str, Callable[[Rng, Size], np.ndarray]] = {
    "wood": draw_wood,
    "marble": draw_marble,
    "linen": draw_linen,
    "granite": draw_granite,
    "terrazzo": draw_terrazzo,
    "wallpaper": draw_wallpaper,
}


def draw_decor(rng: Rng, size: Size, style: str | Path) -> np.ndarray:
    """Return one seamlessly tileable repeat. `style` is a key of `STYLES`, or a photograph's path."""
    if style == "wallpaper":
        return draw_wallpaper(rng, size)
    padded_size = (size[0] + BLEND_PX, size[1] + BLEND_PX)
    image = (
        crop_photograph(rng, padded_size, style)
        if isinstance(style, Path)
        else STYLES[style](rng, padded_size)
    )
    fade = np.linspace(0, 1, BLEND_PX)[:, None, None]
    for _ in range(2):
        image[:BLEND_PX] = fade * image[:BLEND_PX] + (1 - fade) * image[-BLEND_PX:]
        image = image[:-BLEND_PX].swapaxes(0, 1).copy()
    return image
