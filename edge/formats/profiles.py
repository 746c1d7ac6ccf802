"""Converts a page's colours to sRGB."""

import io
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageCms

from calibration.errors import InputError

# Solid cyan, magenta, yellow and black on coated paper, as sRGB.
SOLID_INKS = np.array([(0, 174, 239), (236, 0, 140), (255, 242, 0), (35, 31, 32)])


def convert_to_srgb(name: Path | str, pixels: np.ndarray, profile: bytes | None) -> np.ndarray:
    """Convert (height, width, 3 or 4) uint8 RGB or CMYK to (height, width, 3) uint8.

    Without an ICC `profile`, RGB is assumed to be sRGB and CMYK to use SOLID_INKS. Errors start with `name`.
    """
    mode = "CMYK" if pixels.shape[2] == 4 else "RGB"
    if not profile:
        return _approximate_cmyk(pixels) if mode == "CMYK" else pixels
    try:
        transform = _build_transform(profile, mode)
    except (OSError, ImageCms.PyCMSError) as error:
        raise InputError(
            f"{name}: its colour profile is damaged or is not for {mode} ({error}). "
            "Export it again with the right profile, or with none."
        ) from error
    if transform is None:
        return pixels
    height, width = pixels.shape[:2]
    return np.array(transform.apply(Image.frombytes(mode, (width, height), pixels.tobytes())))


@lru_cache(maxsize=8)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    if mode == "RGB" and ImageCms.getProfileDescription(source).startswith("sRGB"):
        return None
    # This intent maps unprinted paper to white.
    intent = ImageCms.Intent.RELATIVE_COLORIMETRIC
    flags = ImageCms.Flags.BLACKPOINTCOMPENSATION
    return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB", intent, flags=flags)


def _approximate_cmyk(cmyk: np.ndarray) -> np.ndarray:
    """Multiply the four inks' reflectances, each interpolated between white and its solid colour."""
    rgb = np.full((*cmyk.shape[:2], 3), 255, np.uint8)
    for plate, solid in zip(cv2.split(cmyk), SOLID_INKS, strict=True):
        tints = np.linspace((255, 255, 255), solid, 256).round().astype(np.uint8)
        rgb = cv2.multiply(rgb, cv2.LUT(cv2.merge([plate] * 3), tints[None]), scale=1 / 255)
    return rgb
