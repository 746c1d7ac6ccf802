import pytest

from edge.__main__ import configure_process

# Before any test module imports NumPy, so that tests run with the product's thread and allocator settings.
configure_process()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from tests.support.scheduling import SharedFixtureScheduling

    return SharedFixtureScheduling(config, log)


@pytest.fixture(scope="session")
def inspection_harness():
    from tests.support.inspection_harness import InspectionHarness

    return InspectionHarness(seed=3)
