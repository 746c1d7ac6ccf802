"""The CIEDE2000 colour difference, with the parametric factors kL, kC and kH at 1."""

import numpy as np

# The amplitude, harmonic and phase (degrees) of each cosine in the standard's hue weighting function T.
HUE_HARMONICS = ((-0.17, 1, -30), (0.24, 2, 0), (0.32, 3, 6), (-0.2, 4, -63))


def compute_delta_e_2000(lab: np.ndarray, other_lab: np.ndarray) -> np.ndarray:
    """Return ΔE2000, (...) float64, between two (..., 3) arrays of L*, a* and b*."""
    lightness, a, b = np.moveaxis(np.array([lab, other_lab], float), -1, 0)
    a = a * (1.5 - compute_chroma_factor(np.hypot(a, b).mean(0)) / 2)
    chroma = np.hypot(a, b)
    hue = np.degrees(np.arctan2(b, a))
    hue_difference = (hue[1] - hue[0] + 180) % 360 - 180
    mean_hue = (hue[0] + hue_difference / 2) % 360
    mean_chroma = chroma.mean(0)
    lightness_offset = lightness.mean(0) - 50
    hue_weight = 1 + sum(
        amplitude * np.cos(np.radians(harmonic * mean_hue + phase))
        for amplitude, harmonic, phase in HUE_HARMONICS
    )
    # The standard's SL, SC and SH.
    lightness_scale = 1 + 0.015 * lightness_offset**2 / np.sqrt(20 + lightness_offset**2)
    chroma_scale = 1 + 0.045 * mean_chroma
    hue_scale = 1 + 0.015 * mean_chroma * hue_weight
    lightness_term = (lightness[1] - lightness[0]) / lightness_scale
    chroma_term = (chroma[1] - chroma[0]) / chroma_scale
    hue_term = 2 * np.sqrt(chroma.prod(0)) * np.sin(np.radians(hue_difference / 2)) / hue_scale
    # The rotation term RT: in the blue region, the ellipses of equal difference are tilted.
    rotation_angle = np.radians(60 * np.exp(-(((mean_hue - 275) / 25) ** 2)))
    rotation = -2 * compute_chroma_factor(mean_chroma) * np.sin(rotation_angle)
    return np.sqrt(lightness_term**2 + chroma_term**2 + hue_term**2 + rotation * chroma_term * hue_term)


def compute_chroma_factor(chroma: np.ndarray) -> np.ndarray:
    """Return the factor that the standard's G and RC share: 0 for neutral colours, near 1 for saturated."""
    return np.sqrt(chroma**7 / (chroma**7 + 25.0**7))
