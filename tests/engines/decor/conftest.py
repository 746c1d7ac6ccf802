import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from typer.testing import CliRunner

from edge.cli.app import app
from edge.formats.images import write_image
from tests.edge.conftest import harness, sheetgate  # noqa: F401
from tests.support.decor_harness import DPI, DecorHarness


@dataclass(frozen=True)
class TrainedDecor:
    """`other_decor` prints a different pattern on the same scanner."""

    harness: DecorHarness
    other_decor: DecorHarness
    model_path: Path
    calibration_options: list[str]
    teach_output: str


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def run_inspect(*arguments):
    """The JSON records of `sheetgate inspect`, by sheet name."""
    records = map(json.loads, run_cli("inspect", *arguments, "--json").stdout.splitlines())
    return {record["sheet"]: record for record in records}


@pytest.fixture(scope="session")
def granite(tmp_path_factory) -> TrainedDecor:
    """Trained by `sheetgate teach` from artwork, five good scans (too few) and one scan of another decor."""
    directory = tmp_path_factory.mktemp("granite")
    decor_harness = DecorHarness("granite", (768, 704), (384, 384))
    options = decor_harness.write_training_files(directory, scan_count=5)
    other_decor = DecorHarness("wood", (512, 512), (384, 384))
    other_decor.web.scanner = decor_harness.web.scanner
    write_image(directory / "good" / "outlier.tif", other_decor.scan_window().scan, DPI)
    model_path = directory / "granite.decor"
    result = run_cli("teach", *options, "--output", model_path)
    assert result.exit_code == 0, result.output
    return TrainedDecor(decor_harness, other_decor, model_path, options[-2:], result.output)
