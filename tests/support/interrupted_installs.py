"""Produces the state that a SIGKILL would leave at each step of an install.

A step is any change to `state_dir` that Python's audit hooks report. SIGKILL runs no handler and flushes no
buffer, so it leaves exactly the files that exist at that moment. One install can therefore copy its
`state_dir` before every step, instead of repeating the slow self-test for each kill.

`python -m tests.support.interrupted_installs CONFIG BUNDLE` installs into a copy of `state_dir`. It writes
the snapshots, and finally the completed state, to `killed/STEP` beside CONFIG.
With a third argument, STEP, it installs into `state_dir` itself and is really killed before that step.
"""

import os
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

from edge.config import load_config
from edge.updates.install import install_bundle

MODIFYING_EVENTS = {"os.mkdir", "os.rename", "shutil.rmtree", "os.remove"}


def install_with_hook(config, bundle_path, before_step):
    """Call `before_step` with the index of each step. Return the step count."""
    step_indices = count()

    def handle_event(event, arguments):
        opens_for_writing = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        is_change = opens_for_writing or event in MODIFYING_EVENTS
        if is_change and str(arguments[0]).startswith(str(config.state_dir)):
            before_step(next(step_indices))

    sys.addaudithook(handle_event)
    install_bundle(config, bundle_path)
    return next(step_indices)


def snapshot_each_step(config, bundle_path):
    state_dir = shutil.copytree(config.state_dir, config.file.parent / "installing")

    def save_snapshot(step_index):
        shutil.copytree(state_dir, config.file.parent / "killed" / str(step_index))

    step_count = install_with_hook(
        config.model_copy(update={"state_dir": state_dir}), bundle_path, save_snapshot
    )
    save_snapshot(step_count)


def kill_before_step(config, bundle_path, kill_index):
    def kill_if_due(step_index):
        if step_index == kill_index:
            os.kill(os.getpid(), signal.SIGKILL)

    install_with_hook(config, bundle_path, kill_if_due)


if __name__ == "__main__":
    config = load_config(Path(sys.argv[1]))
    bundle_path = Path(sys.argv[2])
    if len(sys.argv) > 3:
        kill_before_step(config, bundle_path, int(sys.argv[3]))
    else:
        snapshot_each_step(config, bundle_path)
