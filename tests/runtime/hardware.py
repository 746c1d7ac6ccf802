"""The tests that need a GPU: `python -m pytest tests/runtime/hardware.py`. Without one they fail.

These are the tests that do not depend on the fakes, run against the installed `tensorrt`.
"""

# ruff: noqa: F401

import pytest

from engines.runtime import open_runtime
from tests.engines.runtime.conftest import cumsum_graph, doubling_graph
from tests.engines.runtime.test_engine_accuracy import (
    test_cumsum_coordinates_are_correct,
    test_float_graphs_match_the_cpu,
)
from tests.engines.runtime.test_kernels import test_the_graph_agrees_with_the_host
from tests.engines.runtime.test_runtimes import (
    test_a_graph_runs_at_each_size_in_its_range,
    test_wrong_inputs_are_refused,
)
from tests.engines.runtime.test_tensorrt_backend import test_any_thread_may_load_and_run
from tests.engines.runtime.test_whole_inspection import (
    statement_job,
    test_both_runtimes_give_the_same_checks,
    test_both_runtimes_give_the_same_verdicts,
)


@pytest.fixture
def open_gpu():
    """Uses the default engine cache, because builds take minutes."""
    return lambda precision=None: open_runtime("tensorrt", precision)


@pytest.fixture
def runtime(open_gpu):
    return open_gpu()
