"""A resumable training loop."""

import logging
import time
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from calibration.atomic_write import open_atomic

CHECKPOINT_STEPS = 250
WARM_UP_STEPS = 100
MAX_GRADIENT_NORM = 2.0
log = logging.getLogger(__name__)


class TrainingTask(Protocol):
    """A network, its data and its loss. `resume_state` is saved in checkpoints, so it holds no classes."""

    network: nn.Module
    resume_state: list[Any]

    def compute_loss(self, rng: np.random.Generator, device: torch.device) -> Tensor:
        """Draw one batch with `rng`, and return its scalar loss."""


def compute_learning_rate(step: int, step_count: int, peak_rate: float) -> float:
    """Warm up, stay constant for the first half so that a run can be extended, then decay linearly to 0."""
    warm_up = (step + 1) / min(WARM_UP_STEPS, step_count)
    decay = 2 * (1 - step / step_count)
    return peak_rate * min(warm_up, 1, decay)


def train_network(
    task: TrainingTask, checkpoint: Path, step_count: int, seed: int, peak_rate: float = 3e-3
) -> nn.Module:
    """Train up to `step_count`, resuming from `checkpoint` if it exists. Returns the network, on the CPU."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    network = task.network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.02, betas=(0.9, 0.99), fused=True)
    first_step = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device)
        network.load_state_dict(saved["network"])
        optimiser.load_state_dict(saved["optimiser"])
        first_step = saved["step"]
        task.resume_state = saved["memory"]
    losses = []
    start_s = time.monotonic()
    for step in range(first_step, step_count):
        optimiser.param_groups[0]["lr"] = compute_learning_rate(step, step_count, peak_rate)
        # Seeded by the step, so that a resumed run draws the same batches as an uninterrupted one.
        loss = task.compute_loss(np.random.default_rng([seed, step]), device)
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM, error_if_nonfinite=True)
        optimiser.step()
        losses.append(loss.item())
        if (step + 1) % CHECKPOINT_STEPS == 0 or step + 1 == step_count:
            state = {"network": network.state_dict(), "optimiser": optimiser.state_dict()}
            with open_atomic(checkpoint) as file:
                torch.save({**state, "step": step + 1, "memory": task.resume_state}, file)
            step_duration_s = (time.monotonic() - start_s) / len(losses)
            log.info(
                "%s: step %d of %d, loss %.4f, %.2f s per step",
                checkpoint.stem,
                step + 1,
                step_count,
                np.mean(losses),
                step_duration_s,
            )
            losses = []
            start_s = time.monotonic()
    return network.to("cpu", memory_format=torch.contiguous_format).eval()
