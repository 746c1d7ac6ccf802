"""Sheet transport under the scanner: skew, slip, local stretch, and the belt as background."""

from dataclasses import dataclass

import cv2
import numpy as np

from simulator.random_fields import Rng, Size, draw_log_uniform, draw_noise_profile, draw_smooth_noise

BELT_MARGIN_MM = 12


def build_pixel_grid(size: Size) -> np.ndarray:
    """Return the (height, width, 2) float32 (x, y) coordinates of each pixel."""
    return np.dstack(np.meshgrid(*(np.arange(length, dtype=np.float32) for length in size)))


@dataclass(frozen=True)
class Passage:
    """One sheet's mapping from scan pixels to page pixels.

    A scan pixel shows the page at the (2, 3) affine `to_page` of its position, plus its (x, y) in the
    (height, width, 2) `displacement`.
    """

    to_page: np.ndarray
    displacement: np.ndarray
    page_size: Size
    image_offset_px: np.ndarray
    interpolation: int

    def page_positions(self) -> np.ndarray:
        """Return the (height, width, 2) page position (x, y) of each scan pixel."""
        height, width = self.displacement.shape[:2]
        return cv2.transform(build_pixel_grid((width, height)), self.to_page) + self.displacement

    def scan_positions(self) -> np.ndarray:
        """Return the ground-truth flow: the (height, width, 2) scan position (x, y) of each page pixel."""
        to_scan = cv2.invertAffineTransform(self.to_page)
        page = build_pixel_grid(self.page_size)
        positions = cv2.transform(page, to_scan)
        # Invert the displacement by fixed-point iteration.
        for _ in range(4):
            displacement = cv2.remap(
                self.displacement, positions, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
            )
            positions = cv2.transform(page - displacement, to_scan)
        return positions

    def warp_to_scan(
        self, light: np.ndarray, paper: np.ndarray, paper_colour: np.ndarray, background: np.ndarray
    ) -> np.ndarray:
        """Warp the page's (3, height, width) `light` into the scan's frame, over `background`.

        `paper` is (height, width), with 0 where it is cut away. `paper_colour` is the unprinted reflectance.
        """
        positions = self.page_positions()
        layers = cv2.merge([*light, paper])
        warped = cv2.remap(
            layers, positions, None, self.interpolation, borderValue=(*paper_colour.tolist(), 1)
        )
        *colours, coverage = cv2.split(warped)
        for axis, length in enumerate(self.page_size):
            on_paper = positions[..., axis] + float(self.image_offset_px[axis])
            coverage *= np.clip(np.minimum(on_paper + 1, length - on_paper), 0, 1)
        return np.maximum(background + (np.stack(colours) - background) * coverage, 0)


@dataclass(frozen=True)
class Transport:
    """A belt that is visible around the sheet or, if `cropped`, a feeder whose scans end at the paper."""

    cropped: bool
    skew_degrees: float
    slip_mm: float
    stretch_mm: float
    lens_mm: float
    jitter_px: float
    belt_colour: np.ndarray
    stripe_pitch_mm: float
    stripe_depth: float

    @classmethod
    def draw(cls, rng: Rng, cropped: bool) -> "Transport":
        return cls(
            cropped=cropped,
            skew_degrees=rng.uniform(0.2, 1.6),
            slip_mm=rng.uniform(0.1, 1.2 if cropped else 0.5),
            stretch_mm=rng.uniform(0.05, 0.3),
            lens_mm=rng.normal(0, 0.1),
            jitter_px=max(0, rng.uniform(-0.05, 0.17)),
            belt_colour=draw_log_uniform(rng, 0.03, 0.2) * rng.uniform(0.9, 1.1, 3),
            stripe_pitch_mm=rng.uniform(2, 7),
            stripe_depth=rng.uniform(0.2, 0.6),
        )

    def get_scan_size(self, page_size: Size, px_per_mm: float) -> Size:
        margin_px = 0 if self.cropped else 2 * round(BELT_MARGIN_MM * px_per_mm)
        return page_size[0] + margin_px, page_size[1] + margin_px

    def draw_passage(
        self, rng: Rng, page_size: Size, px_per_mm: float, image_offset_mm: tuple[float, float] | None = None
    ) -> Passage:
        size = width, height = self.get_scan_size(page_size, px_per_mm)
        displacement = np.dstack(
            [draw_smooth_noise(rng, size, rng.uniform(35, 90) * px_per_mm) for _ in range(2)]
        )
        displacement *= self.stretch_mm * px_per_mm
        slip = draw_noise_profile(rng, height, rng.uniform(35, 90) * px_per_mm)
        slip += 0.12 * draw_noise_profile(rng, height, rng.uniform(8, 20) * px_per_mm)
        displacement[..., 1] += (self.slip_mm * px_per_mm * (slip - slip.mean()))[:, None]
        displacement[..., 0] += self.lens_mm * px_per_mm * np.linspace(-1, 1, width) ** 3
        # A roller that regains its grip shifts the rest of the sheet within a few lines.
        for _ in range(rng.poisson(height / px_per_mm / 150)):
            ramp = np.tanh(
                (np.arange(height) - rng.uniform(0, height)) / (draw_log_uniform(rng, 0.5, 4) * px_per_mm)
            )
            displacement[..., 1] += (rng.uniform(-0.35, 0.35) * self.slip_mm * px_per_mm * ramp)[:, None]
        # The encoder's timing jitter along the belt, and the raggedness of ink edges across it.
        displacement[..., 1] += (
            self.jitter_px * draw_noise_profile(rng, height, draw_log_uniform(rng, 1, 8))[:, None]
        )
        displacement[..., 0] += self.jitter_px * draw_smooth_noise(rng, size, draw_log_uniform(rng, 3, 20))
        # Side guides keep even a long sheet within the scanner's view.
        max_skew_degrees = np.degrees((2 if self.cropped else 5) * px_per_mm / (max(page_size) / 2))
        skew = rng.uniform(-1, 1) * min(self.skew_degrees, max_skew_degrees)
        shrunk = self.cropped and rng.random() < 0.3
        scale = rng.uniform(1, 1.07) if shrunk else rng.uniform(0.997, 1.003)
        to_page = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), skew, scale)
        shift_px = rng.uniform(-1, 1, 2) * (0.7 if self.cropped else 2.5) * px_per_mm
        to_page[:, 2] += shift_px - (np.array(size) - page_size) / 2
        offset_mm = rng.uniform(-0.5, 0.5, 2) if image_offset_mm is None else np.array(image_offset_mm)
        return Passage(
            to_page,
            displacement,
            page_size,
            offset_mm * px_per_mm,
            int(rng.choice([cv2.INTER_LINEAR, cv2.INTER_CUBIC])),
        )

    def draw_background(self, rng: Rng, size: Size, px_per_mm: float) -> np.ndarray:
        """Return the (3, height, width) float32 reflectance of the striped belt."""
        wave = np.sin(2 * np.pi * np.arange(size[0]) / (self.stripe_pitch_mm * px_per_mm) + rng.uniform(0, 7))
        stripes = (1 + self.stripe_depth * np.tanh(3 * wave)).astype(np.float32)
        wear = 1 + 0.05 * draw_smooth_noise(rng, size, px_per_mm)
        return self.belt_colour.astype(np.float32)[:, None, None] * (stripes * wear)
