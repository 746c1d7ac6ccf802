"""Exports marked sheets as a labelled dataset, which `train`, `evaluate` and `tune` read."""

import io
import json
import shutil
import sqlite3
from pathlib import Path
from typing import Any

import tifffile

from calibration.errors import InputError
from edge.config import DaemonConfig
from edge.evidence.store import read_members
from edge.formats.images import write_image
from edge.jobs.reference_source import load_calibration
from edge.jobs.spec import find_recipe
from edge.journal.aggregates import SheetScope
from edge.journal.annotations import Mark
from edge.journal.jobs import find_job, read_opened_spec

ORIGINAL_FILE_NAMES = ("page.tif", "scan.tif", "dpi.json")
CALIBRATION_FILE_NAME = "line.cal"


def export_dataset(
    database: sqlite3.Connection, config: DaemonConfig, scope: SheetScope, directory: Path
) -> tuple[list[int], list[str]]:
    """Write the marked sheets in `scope` to `directory`. Return their numbers, and notes for the user.

    Only sheets with the same calibration as the newest exportable one are included.
    """
    if directory.exists() and any(directory.iterdir()):
        raise InputError(f"{directory}: the output directory is not empty. Choose a new or empty one.")
    query = (
        f"SELECT * FROM marks CROSS JOIN sheets USING (number) WHERE {scope.condition} ORDER BY number DESC"
    )
    sheets: dict[str, dict[str, Any]] = {}
    exported_numbers: list[int] = []
    missing_numbers = []
    other_calibration_numbers = []
    resolutions = set()
    # The (calibration identity, job) of the newest exported sheet.
    latest = None
    for row in database.execute(query).fetchall():
        calibration = json.loads(row["line"]).get("calibration")
        files = read_members(config.state_dir, row["number"], *ORIGINAL_FILE_NAMES)
        if len(files) < len(ORIGINAL_FILE_NAMES):
            missing_numbers.append(row["number"])
        elif latest and calibration != latest[0]:
            other_calibration_numbers.append(row["number"])
        else:
            latest = latest or (calibration, row["job"])
            name = f"sheet-{row['number']:09}"
            mark = Mark.model_validate_json(row["mark"])
            dpi = json.loads(files["dpi.json"])
            sheets[name] = _write_pair(directory, name, mark, files, dpi)
            exported_numbers.append(row["number"])
            resolutions |= set(dpi.values())
    if latest is None:
        raise InputError("No marked sheet still has its page and scan. Mark sheets at the console first.")
    truth = {
        "dpi": resolutions.pop() if len(resolutions) == 1 else None,
        "sheets": dict(sorted(sheets.items())),
    }
    (directory / "truth.json").write_text(json.dumps(truth, indent=1))
    good_count = sum(sheet["verdict"] == "pass" for sheet in sheets.values())
    notes = [f"Exported: {good_count} good, {len(sheets) - good_count} faulty."]
    for numbers, cause in (
        (missing_numbers, "their scans are not kept"),
        (other_calibration_numbers, "they had another calibration"),
    ):
        if numbers:
            notes.append(f"Left out, since {cause}: sheets {', '.join(map(str, sorted(numbers)))}.")
    if latest[0] and not _copy_calibration(database, config, *latest, directory / CALIBRATION_FILE_NAME):
        notes.append(f"Their calibration, {latest[0]}, has been replaced. Add it as {CALIBRATION_FILE_NAME}.")
    return exported_numbers, notes


def _write_pair(
    directory: Path, name: str, mark: Mark, files: dict[str, bytes], dpi: dict[str, float | None]
) -> dict[str, Any]:
    is_good = mark.label == "false_alarm"
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    for part, subdirectory in (("page", "references"), ("scan", "scans"), *[("scan", "good")] * is_good):
        pixels = tifffile.imread(io.BytesIO(files[f"{part}.tif"]))
        (directory / subdirectory).mkdir(exist_ok=True)
        suffix = ".tif" if pixels.shape[2:] == (4,) else ".png"
        write_image(directory / subdirectory / f"{name}{suffix}", pixels, dpi[part])
    return {
        "verdict": "pass" if is_good else "reject",
        "defects": [defect.model_dump() for defect in mark.defects],
    }


def _copy_calibration(
    database: sqlite3.Connection, config: DaemonConfig, identity: str, job: int | None, destination: Path
) -> bool:
    """Copy the job's calibration file, of either side, that has `identity`. Return whether there is one."""
    try:
        spec = read_opened_spec(database, find_job(database, job)) if job else None
        recipe = spec and find_recipe(spec, config.recipes)
        for path in (
            (recipe and recipe.calibration) or config.calibration,
            (recipe and recipe.back.calibration) or config.back_calibration,
        ):
            if path and (calibration := load_calibration(path)) and calibration.identity == identity:
                shutil.copyfile(path, destination)
                break
    except InputError:
        return False
    return destination.exists()
