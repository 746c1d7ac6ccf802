"""The paper's six ways of giving two images to an SSD, at full size and at reduced width."""

from dataclasses import replace

from engines.training.networks.cdssd import EARLY_FUSIONS, PAPER, SHIPPED, Block, Conv, DetectorSize


def build_variants(two_branch: DetectorSize, one_branch: DetectorSize) -> dict[str, DetectorSize]:
    """Derive the late fusions from `two_branch`, and the early fusions from `one_branch`."""
    return {
        "cd_ssd": two_branch,
        "multi_spectral": replace(two_branch, shared_blocks=len(two_branch.blocks), convolution_fusion=True),
        **{name: replace(one_branch, shared_blocks=0, early_fusion=name) for name in EARLY_FUSIONS},
    }


FULL_SIZE = build_variants(PAPER, PAPER)
# The shipped layers, fused as in the paper: after stride 8, and with no difference branch.
THIN_TWO_BRANCH = replace(
    SHIPPED, blocks=(Block((Conv(16, 4, 2),)), *SHIPPED.blocks[1:]), shared_blocks=3, difference_width=0
)
# Its first layer is as wide as both branches together, which is also the shipped second layer's input width.
THIN_ONE_BRANCH = replace(THIN_TWO_BRANCH, blocks=(Block((Conv(32, 4, 2),)), *SHIPPED.blocks[1:]))
THIN = build_variants(THIN_TWO_BRANCH, THIN_ONE_BRANCH)
