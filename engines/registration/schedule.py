"""Dense registration, from coarse to fine: FlowNet2, and then Gauss-Newton refinement.

`python -m benchmarks.registration` compares schedules.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from engines.imaging.warp import Warp
from engines.registration.optical_flow import apply_optical_flow
from engines.registration.pyramid import Pyramid
from engines.registration.refinement import Registration, refine_warp
from engines.runtime.base import Graph


class Schedule(NamedTuple):
    """The pyramid levels of each stage, in order."""

    flow_strides: tuple[int, ...]
    refinement_strides: tuple[int, ...] = (2, 1)


# From this resolution, the flow at stride 8 is as accurate as at 4, and reaches twice as far.
MIN_STRIDE_8_PX_PER_MM = 5.5
# From a coarse search, on a belt and on a cropped scan. An office scanner's feeder slips more than a belt.
RETRY_SCHEDULE = Schedule((8, 4, 4))
CROPPED_SCHEDULE = Schedule((8, 8, 4, 4))


def select_belt_schedule(px_per_mm: float) -> Schedule:
    """Return the schedule that starts from the corners of a sheet on a belt."""
    return Schedule((8 if px_per_mm >= MIN_STRIDE_8_PX_PER_MM else 4,))


def register_scan(
    flow_graph: Graph, levels: Pyramid, warp: Warp, contour: np.ndarray, schedule: Schedule
) -> Registration:
    """`contour` is the paper's border in the scan. Only refinement measures the similarity."""
    for stride in schedule.flow_strides:
        warp = apply_optical_flow(flow_graph, levels[stride], warp, contour)
    registration = Registration(warp, -1, np.zeros(warp.field.shape[:2], np.float32))
    for stride in schedule.refinement_strides:
        refined = refine_warp(levels[stride], registration.warp, contour)
        # Hatching near the optical resolution limit correlates poorly at stride 1, even on the right page.
        registration = replace(refined, similarity=max(refined.similarity, registration.similarity))
    return registration
