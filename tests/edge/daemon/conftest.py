import pytest

from simulator.controller import Controller
from tests.support.daemon_harness import create_page


@pytest.fixture
def directory_line(harness):
    harness.write_pages(map(create_page, range(1, 13)))
    harness.configure()
    harness.device = Controller(harness.directory / "gate")
    return harness
