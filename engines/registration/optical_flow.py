"""One step of FlowNet2, with its flow reduced to a smooth field."""

import numpy as np

from engines.imaging import ops
from engines.imaging.tiling import run_on_pair_on_device
from engines.imaging.warp import Size, Warp, WarpArrays, compute_pixel_positions
from engines.registration.displacement_field import (
    compute_gradients,
    compute_product_means,
    fit_field,
    saturate_structure,
    solve_cell_shifts,
)
from engines.registration.paper_mask import build_sample_mask
from engines.registration.pyramid import PyramidLevel
from engines.runtime.base import Graph
from engines.runtime.device_array import Array, to_host
from engines.runtime.finite import require_finite
from engines.runtime.kernel import kernel

# The flow network's output has a quarter of its input's resolution.
FLOW_STRIDE = 4
# A cell's flow has full weight if this fraction of its squared gradient survives a blur of this sigma.
MIN_COARSE_ENERGY_RATIO = 0.2
COARSE_BLUR_SIGMA_PX = 1.5
# These two are in the level's pixels.
FLOW_OUTLIER_SCALE_PX = 0.3
PAPER_INSET_PX = 1


@kernel
def warp_without_background(level: PyramidLevel, warp: WarpArrays, on_paper: Array) -> list[Array]:
    """Return the page and the warped scan as uint8. The page fills in where the 0 or 1 `on_paper` is 0.

    The belt would otherwise bias the displacements at the page's border.
    """
    scan = ops.remap(level.scan, compute_pixel_positions(warp, level.size, level.stride))
    weights = on_paper.astype(np.float32)
    gain = (scan * weights).sum() / np.maximum((level.page * weights).sum(), 1)
    return [ops.saturate(level.page), ops.saturate(ops.select_by_mask(on_paper, scan, level.page * gain))]


@kernel
def compute_flow_moments(page: Array, flow: Array, grid_size: Size) -> Array:
    """Return (rows, columns, 7) cell means, from the network's (2, rows, columns) `flow` for `page`.

    They are the structure tensor, its product with the flow, and the blurred page's xx and yy.
    """
    height, width = page.shape
    padded_size = FLOW_STRIDE * flow.shape[2], FLOW_STRIDE * flow.shape[1]
    flow_x, flow_y = (ops.resize(component, padded_size)[:height, :width] for component in flow)
    dx, dy = compute_gradients(page)
    # Only the flow's component along the gradient is observable.
    normal_flow = dx * flow_x + dy * flow_y
    coarse_dx, coarse_dy = compute_gradients(ops.blur_gaussian(page, 0, COARSE_BLUR_SIGMA_PX))
    return compute_product_means(
        grid_size,
        *((dx, dx), (dx, dy), (dy, dy)),
        *((dx, normal_flow), (dy, normal_flow)),
        *((coarse_dx, coarse_dx), (coarse_dy, coarse_dy)),
    )


def apply_optical_flow(flow_graph: Graph, level: PyramidLevel, warp: Warp, contour: np.ndarray) -> Warp:
    """Return `warp` with its field refitted to the residual optical flow at `level`.

    `contour` is the paper's border in the scan, as an (n, 2) polygon of (x, y).
    """
    stride = level.stride
    on_paper = build_sample_mask(warp, contour, level.size, PAPER_INSET_PX * stride)
    page, scan = warp_without_background(level, warp.get_arrays(stride), on_paper)
    flow = run_on_pair_on_device(flow_graph, page, scan)["flow"]
    means = to_host(compute_flow_moments(level.page, flow, warp.grid_size))
    require_finite({"flow": means})
    shifts = stride * solve_cell_shifts(means[..., :3], means[..., 3:5])
    # Fine hatching is periodic and so ambiguous. It gets little weight until the rest has converged.
    coarse_ratio = (means[..., 5] + means[..., 6]) / (means[..., 0] + means[..., 2] + 1e-3)
    weights = np.minimum(1, coarse_ratio / MIN_COARSE_ENERGY_RATIO) ** 2
    structure = saturate_structure(means[..., :3]) * weights[..., None]
    return fit_field(warp, structure, shifts, stride, FLOW_OUTLIER_SCALE_PX * stride, is_coarse=True)
