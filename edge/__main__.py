"""The program's start: what must be settled before numpy loads, and then the command line."""

import os

from engines.imaging.allocator import set_malloc_parameter

# glibc returns each large array to the kernel, and every sheet would then pay for fresh pages.
# With one arena, what is kept serves every thread.
MALLOC_DEFAULTS = {
    "MALLOC_TRIM_THRESHOLD_": 256 << 20,
    "MALLOC_MMAP_THRESHOLD_": 32 << 20,
    "MALLOC_ARENA_MAX": 1,
}


def configure_process() -> None:
    """Takes effect in child processes, and in this one unless NumPy has been imported."""
    # Our matrices are small, and OpenBLAS's idle threads spin on the cores that the networks need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # ONNX Runtime otherwise starts a thread on import, which uploads usage events to Microsoft.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    for variable, default in MALLOC_DEFAULTS.items():
        set_malloc_parameter(variable, int(os.environ.get(variable, default)))


def main() -> None:
    configure_process()
    from edge.cli import app

    app.main()


if __name__ == "__main__":
    main()
