from contextlib import closing

import pytest
from typer.testing import CliRunner

from edge.cli.app import app
from tests.support.daemon_harness import DaemonHarness

DaemonHarness.use_fork_server = True


@pytest.fixture
def harness(tmp_path_factory):
    # A short name, since a socket's path is limited to about 100 bytes.
    with closing(DaemonHarness(tmp_path_factory.mktemp("harness"))) as harness:
        yield harness
    print("".join(harness.log))


@pytest.fixture
def sheetgate(harness):
    """Runs a command with the harness's configuration, and returns its standard output."""

    def run_command(*arguments):
        command_line = [*map(str, arguments), "--config", str(harness.config_path)]
        result = CliRunner().invoke(app, command_line, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run_command
