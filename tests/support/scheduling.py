"""Distributes test files among pytest-xdist's workers."""

from xdist.scheduler import LoadFileScheduling

# Each directory's files share a slow session fixture, which every worker that ran one of them would build.
# Units with the most tests start first, so these long ones also finish before the end of the run.
UNSPLIT_DIRECTORIES = (
    "tests/edge/commissioning/",
    "tests/engines/checks/",
    "tests/engines/decor/",
    "tests/engines/training/",
)


class SharedFixtureScheduling(LoadFileScheduling):
    """A worker gets a whole file at a time, or a whole directory of `UNSPLIT_DIRECTORIES`."""

    def _split_scope(self, nodeid):
        return next(filter(nodeid.startswith, UNSPLIT_DIRECTORIES), super()._split_scope(nodeid))
