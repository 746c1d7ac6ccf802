"""The verifier: classifies one patch, after regressing out the differences that the page's edges predict.

A plate out of register, or heavier type, leaves a difference that follows the page's edges, and a defect does
not. So each patch's difference is fitted by least squares to features that are learned from the page alone.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from engines.training.networks.cdssd import Conv, build_layers

# The regression features and the difference's three channels are concatenated, and fill the SIMD lanes.
FEATURE_COUNT = 13
CHANNEL_COUNT = FEATURE_COUNT + 3
FIT_COUNT = 3
# The three unpadded layers that compute the features remove this border, and leave a square of tiles.
BORDER_PX = 3
TILES_PER_SIDE = 5
TILE_PX = 8
WIDE_SIGMA_TILES = 1.8
NARROW_SIGMA_TILES = 0.6
ABSOLUTE_DAMPING = 1e-3
# Relative to the trace. Without it, rounding could leave a matrix on which the inversion diverges.
RELATIVE_DAMPING = 5e-4
INVERSION_ITERATIONS = 10
DIFFERENCE_GAIN = 10
TRUNK_LAYERS = (
    Conv(32, 3, 2),
    Conv(32),
    Conv(48, 3, 2),
    Conv(48),
    Conv(64, 3, 2),
    Conv(64),
    Conv(64, TILES_PER_SIDE, 1, 0),
)


def compute_window_weights() -> Tensor:
    """Return the tiles' weights, (FIT_COUNT, tile_count), in a wide, a central and an annular window."""
    offsets = torch.arange(TILES_PER_SIDE) - TILES_PER_SIDE // 2
    squared_radii = (offsets[:, None] ** 2 + offsets**2).flatten()
    wide, narrow = (
        torch.exp(-squared_radii / (2 * sigma**2)) for sigma in (WIDE_SIGMA_TILES, NARROW_SIGMA_TILES)
    )
    weights = torch.stack([wide, narrow, wide * (1 - narrow) ** 2])
    return weights / weights.sum(1, keepdim=True)


class WindowedRegression(nn.Module):
    """The residuals of a weighted least-squares fit of the difference to the features, in each window."""

    windows: Tensor
    identity: Tensor
    # Matrices that select the difference's channels, and that copy them behind the residuals.
    difference: Tensor
    copy: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("windows", compute_window_weights(), persistent=False)
        self.register_buffer("identity", torch.eye(FEATURE_COUNT), persistent=False)
        difference = torch.eye(CHANNEL_COUNT)[:, FEATURE_COUNT:]
        self.register_buffer("difference", difference, persistent=False)
        self.register_buffer(
            "copy", F.pad(difference, (3 * FIT_COUNT, FEATURE_COUNT - 3 * FIT_COUNT)), persistent=False
        )

    def invert_covariance(self, covariance: Tensor) -> Tensor:
        """Invert with damping, by Newton–Schulz iteration, since TensorRT has no solver."""
        trace = (covariance * self.identity).sum((2, 3), keepdim=True) + FEATURE_COUNT * ABSOLUTE_DAMPING
        damped = (covariance + ABSOLUTE_DAMPING * self.identity) / trace + RELATIVE_DAMPING * self.identity
        inverse = self.identity
        for _ in range(INVERSION_ITERATIONS):
            inverse = inverse @ (2 * self.identity - damped @ inverse)
        return inverse / trace

    def forward(self, inputs: Tensor) -> Tensor:
        """Map features and difference to each fit's residuals, the difference and zeros.

        Input and output are (batch, 40, 40, CHANNEL_COUNT).
        """
        tiles = inputs.reshape(-1, TILE_PX, TILES_PER_SIDE, TILE_PX * CHANNEL_COUNT).transpose(1, 2)
        tiles = tiles.reshape(-1, TILES_PER_SIDE**2, TILE_PX**2, CHANNEL_COUNT)
        # Subtract one pixel's values, or rounding errors would dominate the covariance of a uniform patch.
        origin = tiles[:, :1, :1].detach()
        tiles = tiles - origin
        means = (self.windows @ tiles.mean(2)).unsqueeze(2)
        products = self.windows @ (tiles.transpose(2, 3) @ tiles).flatten(2) / TILE_PX**2
        covariance = (
            products.reshape(-1, FIT_COUNT, CHANNEL_COUNT, CHANNEL_COUNT) - means.transpose(2, 3) * means
        )
        inverse = self.invert_covariance(covariance[:, :, :FEATURE_COUNT, :FEATURE_COUNT])
        coefficients = inverse @ covariance[:, :, :FEATURE_COUNT, FEATURE_COUNT:]
        # Each fit's residuals are linear in the channels, so one matrix product gives them all.
        projection = self.difference - F.pad(coefficients, (0, 0, 0, 3))
        offsets = (means + origin) @ projection
        weights, offsets = (
            F.pad(part.transpose(1, 2).flatten(2), (0, CHANNEL_COUNT - 3 * FIT_COUNT))
            for part in (projection, offsets)
        )
        return (inputs.flatten(1, 2) @ (weights + self.copy) - offsets).reshape(inputs.shape)


class VerifierNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, _ = build_layers((Conv(CHANNEL_COUNT, 3, 1, 0),) * 2, 3, batch_norm=True)
        self.terms = nn.Conv2d(CHANNEL_COUNT, FEATURE_COUNT, 3, bias=False)
        self.fits = WindowedRegression()
        self.trunk, width = build_layers(TRUNK_LAYERS, CHANNEL_COUNT, batch_norm=True)
        self.verdict = nn.Conv2d(width, 1, 1)

    def forward(self, page: Tensor, scan: Tensor) -> list[Tensor]:
        """Return the residuals and one logit per patch. Inputs are (batch, 3, 46, 46), from 0 to 1."""
        centred = page - 0.5
        difference = DIFFERENCE_GAIN * (scan - page)
        features = F.pad(self.terms(self.hidden(centred)).permute(0, 2, 3, 1), (0, 3))
        centred, difference = (
            F.pad(
                image.permute(0, 2, 3, 1)[:, BORDER_PX:-BORDER_PX, BORDER_PX:-BORDER_PX], (FEATURE_COUNT, 0)
            )
            for image in (centred, difference)
        )
        with torch.autocast(centred.device.type, enabled=False):
            residuals = self.fits(features.float() + difference)
        trunk_input = (F.softsign(residuals) + centred).permute(0, 3, 1, 2)
        return [residuals, self.verdict(self.trunk(trunk_input)).flatten()]
