"""The quick version of `benchmarks.fault_growth`."""

import numpy as np
import pytest

from simulator.document_faults import FAULT_NAMES, change_items, grow_fault
from simulator.statements import compose_gallery, compose_statement


@pytest.mark.parametrize("compose", [compose_statement, compose_gallery])
def test_the_faultless_pages_pass(inspect_print, compose):
    assert inspect_print(compose(np.random.default_rng(7))).passed


@pytest.fixture(scope="module", params=FAULT_NAMES)
def fault(request, harness):
    """A fault's name, and its sheets in order of growth."""
    return request.param, grow_fault(request.param, harness.line, seed=7)


def test_a_fault_on_half_or_all_of_the_sheet_is_rejected(harness, fault):
    _, (_, _, half, whole) = fault
    assert [harness.inspect(sheet).passed for sheet in (half, whole)] == [False, False]


def test_one_instance_of_a_fault_is_rejected(request, harness, fault):
    name, sheets = fault
    if name == "substituted font":
        reason = "one oblique line of 6 pt at 200 dpi stays within the limit for coarse type"
        request.applymarker(pytest.mark.xfail(strict=True, reason=reason))
    assert not harness.inspect(sheets[0]).passed


def test_a_larger_fault_includes_a_smaller_one():
    remaining = [
        set(change_items(range(12), fraction, np.random.default_rng(0), lambda _: None))
        for fraction in (0, 0.25, 0.5, 1)
    ]
    assert [len(items) for items in remaining] == [11, 9, 6, 0]
    assert remaining[0] > remaining[1] > remaining[2]
