"""Builds a golden reference from sheets that an operator has approved at the console."""

import io
import json
import sqlite3
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import numpy as np
import tifffile

from calibration.errors import InputError
from edge.config import DaemonConfig
from edge.evidence.store import REVERSE_PREFIX, read_members
from edge.inspection.golden import MIN_APPROVED_SHEET_COUNT, GoldenSummary, validate_request, write_golden
from edge.jobs.recipe import Recipe
from edge.jobs.reference_source import load_calibration
from edge.jobs.spec import JobSpec, find_recipe
from engines.imaging.raster import Raster


def read_front_scan(state_dir: Path, sheet: sqlite3.Row) -> Raster:
    prefix = REVERSE_PREFIX if json.loads(sheet["line"]).get("primary_side") == "back" else ""
    scan_name, dpi_name = f"{prefix}scan.tif", f"{prefix}dpi.json"
    members = read_members(state_dir, sheet["number"], scan_name, dpi_name)
    if len(members) < 2:
        raise InputError(f"sheet {sheet['number']}: its scan is no longer kept. Approve a more recent sheet.")
    pixels = np.atleast_3d(tifffile.imread(io.BytesIO(members[scan_name])))
    return Raster(pixels, json.loads(members[dpi_name])["scan"])


def require_calibration(sheet: sqlite3.Row, path: Path, identity: str) -> None:
    """Refuse a sheet that was scanned before the calibration at `path` was made, unless it used that one."""
    record = json.loads(sheet["line"])
    front = record.get("sides", {}).get("front", record)
    is_older = datetime.fromisoformat(sheet["time"]).timestamp() < path.stat().st_mtime
    if is_older and front.get("calibration") != identity:
        raise InputError(f"sheet {sheet['number']}: it had another calibration. Approve a more recent sheet.")


def approve_sheets(
    database: sqlite3.Connection,
    config: DaemonConfig,
    numbers: Sequence[int],
    output: Path,
    recipe_name: str | None = None,
) -> GoldenSummary:
    """Write the reference of the sheets `numbers` to `output`, for jobs with the saved `recipe_name`."""
    numbers = sorted(set(numbers))
    validate_request(len(numbers), output)
    if len(numbers) < MIN_APPROVED_SHEET_COUNT:
        raise InputError(
            f"Approve at least {MIN_APPROVED_SHEET_COUNT} sheets, so that no one sheet's specks are kept."
        )
    rows = [
        database.execute("SELECT * FROM sheets WHERE number = ?", (number,)).fetchone() for number in numbers
    ]
    if None in rows:
        raise InputError(f"sheet {numbers[rows.index(None)]} is not in the journal. Check its number.")
    recipe = find_recipe(JobSpec(references=output, recipe=recipe_name or Recipe()), config.recipes)
    calibration_path = recipe.calibration or config.calibration
    calibration = load_calibration(calibration_path)
    if calibration_path and calibration:
        for row in rows:
            require_calibration(row, calibration_path, calibration.identity)
    scans = [(f"sheet {row['number']}", read_front_scan(config.state_dir, row)) for row in rows]
    return write_golden(
        scans, calibration, recipe, "belt" if config.scanner.framing == "belt" else "cropped", output
    )
