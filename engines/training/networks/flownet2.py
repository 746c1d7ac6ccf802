"""FlowNet2 (Ilg et al., 2017) with configurable width.

Images are (N, C, H, W) float32 in [0, 1]. Flow is (N, 2, h, w): (x, y) in input pixels, such that `scan` at
p + flow corresponds to `page` at p.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from engines.training.networks.correlation import correlate

ENCODER_WIDTHS = (64, 128, 256, 512, 512, 1024)
DECODER_WIDTHS = (64, 128, 256, 512)
REDIRECT_WIDTH = 32
LEAKY_SLOPE = 0.1
# A stage's flow has 1 / FLOW_STRIDE of the input's resolution.
FLOW_STRIDE = 4
# Local means are computed at 1 / POOL_STRIDE of the input's resolution.
POOL_STRIDE = 4
MAGNITUDE_EPSILON = 1e-4
VARIANCE_EPSILON = 4e-4
LUCAS_KANADE_DAMPING = 0.02


@dataclass(frozen=True)
class FlowSize:
    """`stack` lists the refinement stages in order. `has_fusion` adds the SD and fusion stages."""

    stack: tuple[str, ...] = ("C", "S", "S")
    has_fusion: bool = True
    width_divisor: int = 1
    channels: int = 3
    downsample_count: int = 6
    correlation_radius: int = 10
    # Batch norm, local contrast and a least-squares motion cue, so that a narrow network trains in minutes.
    has_training_aids: bool = False


FULL = FlowSize()
SHIPPED = FlowSize(
    stack=("S", "S"),
    has_fusion=False,
    width_divisor=8,
    channels=1,
    downsample_count=4,
    has_training_aids=True,
)


def make_conv(
    size: FlowSize, in_channels: int, out_channels: int, kernel: int = 3, stride: int = 1
) -> nn.Module:
    norm = [nn.BatchNorm2d(out_channels)] if size.has_training_aids else []
    convolution = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2)
    return nn.Sequential(convolution, *norm, nn.LeakyReLU(LEAKY_SLOPE))


def upsample(tensor: Tensor, factor: int) -> Tensor:
    return F.interpolate(tensor, scale_factor=float(factor), mode="bilinear")


def warp(image: Tensor, flow: Tensor) -> Tensor:
    """Sample `image` at p + `flow`, bilinearly. Both have the same height and width."""
    # Integer `arange` exports as Range. TensorRT miscomputes CumSum, and limits a floating-point Range.
    rows, columns = (torch.arange(1, size + 1, device=flow.device).float() for size in flow.shape[2:])
    x = (2 * (columns + flow[:, 0]) - 1) / columns[-1:] - 1
    y = (2 * (rows[:, None] + flow[:, 1]) - 1) / rows[-1:] - 1
    return F.grid_sample(image, torch.stack([x, y], 3), padding_mode="border", align_corners=False)


def compute_magnitude(vectors: Tensor) -> Tensor:
    return ((vectors * vectors).sum(1, keepdim=True) + MAGNITUDE_EPSILON).sqrt()


def compute_local_mean(image: Tensor) -> Tensor:
    """Return the mean over 12 × 12 pixels, at 1 / `POOL_STRIDE` of the resolution."""
    return F.avg_pool2d(F.avg_pool2d(image, POOL_STRIDE), 3, 1, 1, count_include_pad=False)


def normalise_local_contrast(image: Tensor) -> Tensor:
    detail = image - upsample(compute_local_mean(image), POOL_STRIDE)
    return detail / upsample((compute_local_mean(detail * detail) + VARIANCE_EPSILON).sqrt(), POOL_STRIDE)


def compute_motion_cue(page: Tensor, scan: Tensor) -> Tensor:
    """Return the damped Lucas-Kanade flow at 1 / `POOL_STRIDE` resolution. It is valid below one pixel."""
    # Half the mean image, so that its central differences are gradients.
    half_mean = F.pad((page + scan).mean(1, keepdim=True) / 4, [1] * 4)
    dt = (page - scan).mean(1, keepdim=True)
    dx = half_mean[:, :, 1:-1, 2:] - half_mean[:, :, 1:-1, :-2]
    dy = half_mean[:, :, 2:, 1:-1] - half_mean[:, :, :-2, 1:-1]
    products = torch.cat([dx * dx, dx * dy, dy * dy, dx * dt, dy * dt], 1)
    xx, xy, yy, xt, yt = compute_local_mean(products).split(1, 1)
    xx = xx + LUCAS_KANADE_DAMPING
    yy = yy + LUCAS_KANADE_DAMPING
    return torch.cat([yy * xt - xy * yt, xx * yt - xy * xt], 1) / (xx * yy - xy * xy)


class Decoder(nn.Module):
    """Upsamples the coarsest features and predicts flow at each level. Widths are listed fine to coarse."""

    def __init__(self, skip_widths: list[int], widths: list[int], has_smoothing: bool):
        super().__init__()
        in_channels = skip_widths[-1]
        self.enlarge_features = nn.ModuleList()
        self.enlarge_flow = nn.ModuleList()
        self.predict = nn.ModuleList([nn.Conv2d(in_channels, 2, 3, 1, 1)])
        for skip_width, width in reversed(list(zip(skip_widths[:-1], widths, strict=False))):
            self.enlarge_features.append(nn.ConvTranspose2d(in_channels, width, 4, 2, 1))
            self.enlarge_flow.append(nn.ConvTranspose2d(2, 2, 4, 2, 1))
            in_channels = skip_width + width + 2
            smoothing = [nn.Conv2d(in_channels, width, 3, 1, 1)] if has_smoothing else []
            head = nn.Conv2d(width if has_smoothing else in_channels, 2, 3, 1, 1)
            self.predict.append(nn.Sequential(*smoothing, head))

    def forward(self, skips: list[Tensor]) -> Tensor:
        features = skips[-1]
        flow = self.predict[0](features)
        for level, skip in enumerate(reversed(skips[:-1])):
            upsampled = F.leaky_relu(self.enlarge_features[level](features), LEAKY_SLOPE)
            features = torch.cat([skip, upsampled, self.enlarge_flow[level](flow)], 1)
            flow = self.predict[level + 1](features)
        return flow


class Stage(nn.Module):
    """A FlowNetC (correlation), FlowNetS (simple) or FlowNetSD (small displacement) stage."""

    def __init__(self, size: FlowSize, kind: str, in_channels: int):
        super().__init__()
        self.size = size
        widths = [width // size.width_divisor for width in ENCODER_WIDTHS[: size.downsample_count]]
        width1, width2, width3 = widths[:3]
        if kind == "SD":
            self.entry = nn.Sequential(
                make_conv(size, in_channels, width1), make_conv(size, width1, width1, 3, 2),
                make_conv(size, width1, width2), make_conv(size, width2, width2, 3, 2),
                make_conv(size, width2, width2),
            )  # fmt: skip
        else:
            self.entry = nn.Sequential(
                make_conv(size, in_channels, width1, 7, 2), make_conv(size, width1, width2, 5, 2)
            )
        self.cue = nn.Conv2d(2, width2, 3, 1, 1) if size.has_training_aids else None
        self.third = make_conv(size, width2, width3, 3 if kind == "SD" else 5, 2)
        redirect_width = REDIRECT_WIDTH // size.width_divisor
        self.redirect = make_conv(size, width3, redirect_width, 1) if kind == "C" else None
        joined_width = (2 * size.correlation_radius + 1) ** 2 + redirect_width if kind == "C" else width3
        self.deeper = nn.ModuleList([make_conv(size, joined_width, width3)])
        for fine, coarse in pairwise(widths[2:]):
            self.deeper.append(
                nn.Sequential(make_conv(size, fine, coarse, 3, 2), make_conv(size, coarse, coarse))
            )
        self.decoder = Decoder(
            widths[1:], [width // size.width_divisor for width in DECODER_WIDTHS], kind == "SD"
        )

    def forward(self, page: Tensor, scan: Tensor, *extras: Tensor) -> Tensor:
        skips = [self.entry(page if self.redirect else torch.cat([page, scan, *extras], 1))]
        if self.cue:
            skips[0] = skips[0] + self.cue(compute_motion_cue(page, scan))
        features = self.third(skips[0])
        if self.redirect:
            matches = correlate(features, self.third(self.entry(scan)), self.size.correlation_radius)
            features = torch.cat([self.redirect(features), F.leaky_relu(matches, LEAKY_SLOPE)], 1)
        for block in self.deeper:
            features = block(features)
            skips.append(features)
        return self.decoder(skips)


class Fusion(nn.Module):
    """Fuses the stack's flow and the small-displacement flow per pixel, at full resolution."""

    def __init__(self, size: FlowSize):
        super().__init__()
        narrow = 64 // size.width_divisor
        wide = 128 // size.width_divisor
        self.blocks = nn.ModuleList([
            make_conv(size, size.channels + 8, narrow),
            nn.Sequential(make_conv(size, narrow, narrow, 3, 2), make_conv(size, narrow, wide)),
            nn.Sequential(make_conv(size, wide, wide, 3, 2), make_conv(size, wide, wide)),
        ])  # fmt: skip
        self.decoder = Decoder(
            [narrow, wide, wide], [16 // size.width_divisor, 32 // size.width_divisor], True
        )

    def forward(self, page: Tensor, scan: Tensor, flows: list[Tensor]) -> Tensor:
        errors = [compute_magnitude(page - warp(scan, flow)) for flow in flows]
        skips = [torch.cat([page, *flows, *map(compute_magnitude, flows), *errors], 1)]
        for block in self.blocks:
            skips.append(block(skips[-1]))
        return self.decoder(skips[1:])


class FlowNet2(nn.Module):
    def __init__(self, size: FlowSize):
        super().__init__()
        self.size = size
        channels = size.channels
        in_channels = {"C": channels, "S": 3 * channels + 3}
        self.stack = nn.ModuleList(Stage(size, kind, in_channels[kind]) for kind in size.stack)
        self.small = Stage(size, "SD", 2 * channels) if size.has_fusion else None
        self.fusion = Fusion(size) if size.has_fusion else None

    def forward(self, page: Tensor, scan: Tensor) -> list[Tensor]:
        """Return each stage's flow, the final one last. Only the fusion stage's has full resolution."""
        if self.size.has_training_aids:
            page, scan = normalise_local_contrast(page), normalise_local_contrast(scan)
        flows: list[Tensor] = []
        for kind, stage in zip(self.size.stack, self.stack, strict=True):
            if flows:
                prior_flow = upsample(flows[-1], FLOW_STRIDE)
                warped = warp(scan, prior_flow)
            else:
                prior_flow = torch.zeros_like(page[:, :1]).repeat(1, 2, 1, 1)
                warped = scan
            extras = (scan, prior_flow / FLOW_STRIDE, compute_magnitude(page - warped)) if kind == "S" else ()
            flows.append(stage(page, warped, *extras) + (flows[-1] if flows else 0))
        if self.small and self.fusion:
            flows.append(self.small(page, scan))
            flows.append(self.fusion(page, scan, [upsample(flow, FLOW_STRIDE) for flow in flows[-2:]]))
        return flows
