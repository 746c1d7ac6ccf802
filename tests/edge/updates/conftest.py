import pytest

from tests.support.bundle_builder import BundleVendor


@pytest.fixture(scope="session")
def vendor(tmp_path_factory):
    return BundleVendor(tmp_path_factory.mktemp("vendor"))
