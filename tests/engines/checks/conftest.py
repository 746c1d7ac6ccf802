import numpy as np
import pytest

from benchmarks.fault_growth import DocumentLine
from engines.settings import Sensitivity
from simulator.document_faults import FaultySheet
from simulator.statements import compose_statement


@pytest.fixture(scope="session")
def harness():
    return DocumentLine(seed=3, dpi=200)


@pytest.fixture(scope="session")
def statement():
    return compose_statement(np.random.default_rng(1))


@pytest.fixture(scope="session")
def inspect_print(harness):
    """Inspect a print of `printed`, by default a faultless one, against the PDF of `reference`."""

    def inspect(reference, printed=None, line=None, **settings):
        sheet = FaultySheet(reference, printed or reference, line or harness.line)
        return harness.inspect(sheet, sensitivity=Sensitivity(**settings))

    return inspect
