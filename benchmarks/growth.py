"""Time each job at its base size and at ten times that: `python -m benchmarks.growth [ROW]...`."""

import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.speed import time_command
from edge.gates.messages import Outcome
from edge.journal.database import open_journal
from edge.journal.sheets import SAVE_SHEET, Sheet
from engines.evaluation.assets import AssetSet
from engines.evaluation.simulation import EvaluationPlan
from engines.results import InspectionResult, Reason
from engines.runtime.manifest import SHIPPED_MODELS

CONFIG_YAML = "state_dir: state\nscanner: {type: folder, path: .}\nwatch_only: true\n"


def time_report(directory: Path, scale_factor: int) -> float:
    verdict = InspectionResult(Reason.OK, 0.1)
    numbers = range(1, 20_000 * scale_factor + 1)
    sheets = (Sheet(n, f"{n}", 0, 0, None, verdict=verdict, outcome=Outcome.DELIVERED) for n in numbers)
    with open_journal(directory / "state") as database, database:
        database.executemany(SAVE_SHEET, (sheet.to_row() for sheet in sheets))
    (directory / "sheetgate.yaml").write_text(CONFIG_YAML)
    duration_s, output = time_command("report", "--config", directory / "sheetgate.yaml", "--json")
    assert output.count("\n") == len(numbers)
    return duration_s


def time_simulator(directory: Path, scale_factor: int) -> float:
    size_mm = 127 * scale_factor**0.5, 317.5 * scale_factor**0.5
    plan = EvaluationPlan(AssetSet.load_split(None, held_out=True), 2, 2, size_mm=size_mm)
    start_s = time.perf_counter()
    for number in range(4):
        plan.simulate_sheet(number)
    return time.perf_counter() - start_s


def time_training(directory: Path, scale_factor: int) -> float:
    options = [
        f"--{network}-{quantity}={count * scale_factor}"
        for network in ("flow", "detector", "referee")
        for quantity, count in (("sheets", 3), ("steps", 10))
    ]
    return time_command(
        "train", "--run", directory, "--start-from", SHIPPED_MODELS, "--threshold-sheets=0", *options
    )[0]


# Each row's description, and the function that returns its duration in seconds.
ROWS = {
    "report": ("`report --json` on a journal of 20,000 sheets", time_report),
    "simulator": ("The simulator, on four sheets of 500 × 1250 pixels, by area", time_simulator),
    "training": ("`train`, with 3 sheets and 10 steps for each network", time_training),
}


def main(rows: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(ROWS)}.")] = None) -> None:
    if not set(rows or ()) <= ROWS.keys():
        raise typer.BadParameter(f"the rows are {', '.join(ROWS)}")
    print("| Job | Once | Ten times over | Ratio |\n|---|---|---|---|")
    for row in rows or ROWS:
        description, time_job = ROWS[row]
        with (
            tempfile.TemporaryDirectory() as base_directory,
            tempfile.TemporaryDirectory() as tenfold_directory,
        ):
            base_s = time_job(Path(base_directory), 1)
            tenfold_s = time_job(Path(tenfold_directory), 10)
        print(
            f"| {description} | {base_s:.1f} s | {tenfold_s:.1f} s | {tenfold_s / base_s:.1f} |", flush=True
        )


if __name__ == "__main__":
    typer.run(main)
