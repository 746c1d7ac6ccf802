"""CD-SSD (Haik et al., 2020) at any size: two Siamese branches, concatenated, under a multibox head.

With early fusion it is a plain SSD on one image that combines page and scan.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from engines.detection.multibox import ANCHOR_SHAPES

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
DIFFERENCE_GAIN = 10
INITIAL_DEFECT_LOGIT = -3


class Conv(NamedTuple):
    width: int
    kernel: int = 3
    stride: int = 1
    padding: int = 1
    dilation: int = 1


class Pool(NamedTuple):
    kernel: int = 2
    stride: int = 2
    padding: int = 0


class Block(NamedTuple):
    """A block with `anchors` feeds the multibox head. A shared block feeds it both branches."""

    layers: tuple[Conv | Pool, ...]
    anchors: int = 0


@dataclass(frozen=True)
class DetectorSize:
    """An architecture. The first `shared_blocks` blocks run on each image, with shared weights."""

    blocks: tuple[Block, ...]
    shared_blocks: int
    batch_norm: bool = False
    # The width of a third branch, on scan - page, which is concatenated with the other two.
    difference_width: int = 0
    # Widths of a top-down path, coarse to fine, that ends in maps of defects and their kinds.
    map_widths: tuple[int, ...] = ()
    # One of EARLY_FUSIONS, instead of the branches.
    early_fusion: str | None = None
    # Multi-spectral SSD (Osin et al.): a 1 × 1 convolution fuses the branches for each head or map.
    convolution_fusion: bool = False
    # Adds a map of the distances from each cell to the four edges of its defect's box.
    edge_map: bool = False


def fuse_pseudo_colour(page: Tensor, scan: Tensor) -> Tensor:
    """Return an image that is grey where the lumas are equal, and green or magenta where they differ."""
    luma = page.new_tensor(LUMA_WEIGHTS).view(1, 3, 1, 1)
    page, scan = ((image * luma).sum(1, keepdim=True) for image in (page, scan))
    return torch.cat([page, scan, page], 1)


# The fused image's channel count, and the function that computes it.
EARLY_FUSIONS: dict[str, tuple[int, Callable[[Tensor, Tensor], Tensor]]] = {
    "pseudo_colour": (3, fuse_pseudo_colour),
    "concatenate": (6, lambda page, scan: torch.cat([page, scan], 1)),
    "difference": (3, lambda page, scan: scan - page),
    # The exporter would drop an input that nothing reads.
    "scan_only": (3, lambda page, scan: scan + 0 * page),
}


def create_extra_block(width: int, anchors: int, kernel: int = 3, stride: int = 2) -> Block:
    """Return one of the bottleneck blocks that SSD appends to VGG16."""
    return Block((Conv(width // 2, 1, 1, 0), Conv(width, kernel, stride)), anchors)


PAPER = DetectorSize(
    blocks=(
        Block((Conv(64),) * 2),
        Block((Pool(), *(Conv(128),) * 2)),
        Block((Pool(), *(Conv(256),) * 3)),
        Block((Pool(), *(Conv(512),) * 3), 4),  # to conv4_3
        Block((Pool(), *(Conv(512),) * 3, Pool(3, 1, 1))),  # to pool5
        Block((Conv(1024, 3, 1, 6, 6), Conv(1024, 1, 1, 0)), 6),
        create_extra_block(512, 6),
        create_extra_block(256, 6),
        create_extra_block(256, 6),
        create_extra_block(256, 4),
        create_extra_block(256, 4, 4, 1),
    ),
    shared_blocks=5,
)
SHIPPED = DetectorSize(
    blocks=(
        Block((Conv(8, 4, 2),)),
        Block((Conv(32, 3, 2), Conv(32))),
        Block((Conv(48, 3, 2), Conv(48))),
        Block((Conv(64, 3, 2), Conv(64)), len(ANCHOR_SHAPES)),
        Block((Conv(64, 3, 2), Conv(64)), len(ANCHOR_SHAPES)),
    ),
    shared_blocks=1,
    batch_norm=True,
    difference_width=16,
    map_widths=(48, 32, 16),
)


def build_layers(
    layers: tuple[Conv | Pool, ...], input_width: int, batch_norm: bool
) -> tuple[nn.Sequential, int]:
    """Return the layers, with a ReLU after each convolution, and their output width."""
    modules: list[nn.Module] = []
    width = input_width
    for layer in layers:
        if isinstance(layer, Pool):
            modules.append(nn.MaxPool2d(*layer, ceil_mode=True))
            continue
        modules.append(nn.Conv2d(width, *layer, bias=not batch_norm))  # type: ignore[arg-type]
        if batch_norm:
            modules.append(nn.BatchNorm2d(layer.width))
        modules.append(nn.ReLU(inplace=True))
        width = layer.width
    return nn.Sequential(*modules), width


class ScaledNorm(nn.Module):
    """SSD's L2 normalisation with a learned scale, for the large activations of conv4_3."""

    def __init__(self, width: int):
        super().__init__()
        self.scale = nn.Parameter(torch.full((1, width, 1, 1), 20.0))

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features) * self.scale


class DefectMap(nn.Module):
    """A top-down decoder with lateral connections. It segments long, thin defects that anchors can't fit."""

    def __init__(self, skip_widths: list[int], widths: tuple[int, ...], kind_count: int, edge_map: bool):
        super().__init__()
        coarser_widths = (skip_widths[-1], *widths)
        self.from_above = nn.ModuleList(
            nn.Conv2d(coarser, width, 1) for coarser, width in zip(coarser_widths, widths, strict=False)
        )
        self.from_beside = nn.ModuleList(
            nn.Conv2d(skip, width, 1) for skip, width in zip(skip_widths[-2::-1], widths, strict=False)
        )
        self.mix = nn.ModuleList(build_layers((Conv(width),), width, batch_norm=True)[0] for width in widths)
        self.defect = nn.Conv2d(widths[-1], 1, 1)
        self.kind = nn.Conv2d(widths[-2], kind_count, 1)
        nn.init.constant_(self.defect.bias, INITIAL_DEFECT_LOGIT)  # type: ignore[arg-type]
        self.edges = nn.Conv2d(widths[-2], 4, 3, 1, 1) if edge_map else None

    def forward(self, skips: list[Tensor]) -> list[Tensor]:
        levels = [skips[-1]]
        for skip, top_down, lateral, mix in zip(
            skips[-2::-1], self.from_above, self.from_beside, self.mix, strict=False
        ):
            merged = lateral(skip) + F.interpolate(top_down(levels[-1]), scale_factor=2.0)
            levels.append(mix(F.relu(merged)))
        edges = [self.edges(levels[-2])] if self.edges else []
        return [*edges, self.defect(levels[-1]), self.kind(levels[-2])]


class CDSSD(nn.Module):
    def __init__(self, size: DetectorSize, kind_count: int = 0):
        super().__init__()
        self.size = size
        self.blocks = nn.ModuleList()
        self.heads = nn.ModuleDict()
        self.fusions = nn.ModuleDict()
        width = EARLY_FUSIONS[size.early_fusion][0] if size.early_fusion else 3
        skip_widths = []
        for index, block in enumerate(size.blocks):
            if index == size.shared_blocks and not size.early_fusion:
                width = 2 * width + size.difference_width
            layers, width = build_layers(block.layers, width, size.batch_norm)
            self.blocks.append(layers)
            skip_width = 2 * width if index < size.shared_blocks else width
            if size.convolution_fusion and (block.anchors or (size.map_widths and index)):
                fusion, skip_width = build_layers((Conv(width, 1, 1, 0),), skip_width, size.batch_norm)
                self.fusions[str(index)] = fusion
            skip_widths.append(skip_width)
            if block.anchors:
                norm = [ScaledNorm(skip_width)] if not (self.heads or size.batch_norm) else []
                # For each anchor: four offsets, and the two classes, background and defect.
                predictor = nn.Conv2d(skip_width, 6 * block.anchors, 3, 1, 1)
                self.heads[str(index)] = nn.Sequential(*norm, predictor)
        self.difference = (
            build_layers((Conv(size.difference_width, 4, 2),), 3, batch_norm=True)[0]
            if size.difference_width
            else None
        )
        self.map = (
            DefectMap(skip_widths, size.map_widths, kind_count, size.edge_map) if size.map_widths else None
        )

    def forward(self, page: Tensor, scan: Tensor) -> list[Tensor]:
        """Return each head's predictions, fine to coarse, then any edge, defect and kind maps.

        `page` and `scan` are (batch, 3, height, width), from 0 to 1.
        """
        early_fusion = self.size.early_fusion
        branches = [EARLY_FUSIONS[early_fusion][1](page, scan)] if early_fusion else [page, scan]
        outputs = []
        skips = []
        for index, block in enumerate(self.blocks):
            if index == self.size.shared_blocks and not early_fusion:
                if self.difference:
                    # Softsign compresses the range, so that a strong difference does not mask a faint one.
                    branches.append(self.difference(F.softsign(DIFFERENCE_GAIN * (scan - page))))
                branches = [torch.cat(branches, 1)]
            branches = [block(branch) for branch in branches]
            # No head or map reads the first block's features.
            if index:
                features = torch.cat(branches, 1) if len(branches) > 1 else branches[0]
                skips.append(self.fusions[str(index)](features) if str(index) in self.fusions else features)
            if str(index) in self.heads:
                outputs.append(self.heads[str(index)](skips[-1]))
        return outputs + (self.map(skips) if self.map else [])
