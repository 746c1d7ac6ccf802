"""`sheetgate job`. These commands work on the journal, whether or not the daemon is running."""

import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from calibration.errors import InputError
from edge.cli.commands.roll import show_roll_map
from edge.cli.commands.run import ConfigFile, JsonFlag

if TYPE_CHECKING:
    from edge.journal.jobs import JobAction

SPEED_TRIAL_TIMEOUT_S = 20.0
POLL_INTERVAL_S = 0.1
JobId = Annotated[int, typer.Argument(metavar="JOB", help="Its number, from `job list`.")]
app = typer.Typer(help="Load, list, end and cancel jobs, without a restart.", no_args_is_help=True)


@app.command("load")
def load_job(
    references: Annotated[
        Path, typer.Argument(help="A PDF, a multi-page TIFF, a directory of pages or a .decor.")
    ],
    config_path: ConfigFile,
    copies: Annotated[str, typer.Option(help="Collated copies, or `endless`.")] = "1",
    sheets_per_piece: Annotated[int, typer.Option(min=1, help="Sheets that make one mailpiece.")] = 1,
    manifest: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A CSV of piece id, first page and page count.")
    ] = None,
    piece_barcode: Annotated[
        str | None, typer.Option(metavar="TEMPLATE", help="Such as '{piece:8}{sheet:2}{sheets:2}'.")
    ] = None,
    document_parts: Annotated[
        bool | None,
        typer.Option(help="Take the pieces from PDF/VT records. The default is to, if there are any."),
    ] = None,
    broken_pieces: Annotated[
        str, typer.Option(help="`divert` or `deliver` the remaining sheets of a broken piece.")
    ] = "divert",
    recipe: Annotated[str | None, typer.Option(help="The name of a saved recipe.")] = None,
    dpi: Annotated[
        float | None, typer.Option(min=1, help="The PDF render resolution. Overrides image tags.")
    ] = None,
) -> None:
    """Add a job to the queue, and report its maximum inspection speed."""
    from pydantic import ValidationError

    from edge.config import load_config
    from edge.jobs.content_pin import ContentPin
    from edge.jobs.loading import get_source_pagination, store_layout, validate_pieces
    from edge.jobs.notices import list_job_notices
    from edge.jobs.sheet_references import SheetReferences
    from edge.jobs.spec import JobSpec
    from edge.journal import jobs
    from edge.journal.audit import get_shell_user
    from edge.journal.database import escape_surrogates, is_daemon_running, open_journal

    config = load_config(config_path)
    values = {
        "copies": copies,
        "sheets_per_piece": sheets_per_piece,
        "manifest": manifest and manifest.absolute(),
        "piece_barcode": piece_barcode,
        "document_parts": document_parts,
        "broken_pieces": broken_pieces,
        "dpi": dpi,
        "recipe": recipe or {},
    }
    try:
        spec = JobSpec.model_validate({"references": references.absolute(), **values})
    except ValidationError as error:
        details = error.errors()[0]
        option = "".join(f"--{key}: ".replace("_", "-") for key in details["loc"][:1])
        raise InputError(f"{option}{details['msg'].removeprefix('Value error, ')}") from None
    with closing(SheetReferences(spec, config)) as source, open_journal(config.state_dir) as database:
        # Reject the job now if its first page can't be decoded.
        source.read(0)
        block = validate_pieces(spec, source)
        # The pieces are stored now, so the pages that they were checked against are pinned now too.
        pin = ContentPin.from_contents(spec.references) if block else None
        with database:
            job_id = jobs.insert_job(database, spec, get_shell_user())
            if pin:
                store_layout(database, job_id, source, block, pin)
        contents = get_source_pagination(source).describe(len(block.ids) if block else None)
        print(f"Job {job_id} is queued: {contents} from {references}.", flush=True)
        if spec.is_decor:
            return
        for notice in list_job_notices(source, config):
            print(f"Note: {escape_surrogates(notice)}.", flush=True)
        deadline_s = time.monotonic() + SPEED_TRIAL_TIMEOUT_S
        row = jobs.find_job(database, job_id)
        while (
            not row["sheets_per_min"]
            and is_daemon_running(config.state_dir)
            and time.monotonic() < deadline_s
        ):
            time.sleep(POLL_INTERVAL_S)
            row = jobs.find_job(database, job_id)
            if row["problem"]:
                raise InputError(f"The daemon could not open job {job_id}. {row['problem']}")
        print(
            _format_speed(dict(row))
            or "The daemon will time it when the line is idle: see `sheetgate job list`."
        )


@app.command("list")
def list_jobs(config_path: ConfigFile, as_json: JsonFlag = False) -> None:
    """List every job, with its progress and its maximum line speed."""
    from edge.journal.database import escape_surrogates
    from edge.journal.jobs import get_pagination, summarise_job

    with _open_configured_journal(config_path) as database:
        for row in database.execute("SELECT * FROM jobs ORDER BY id").fetchall():
            job = summarise_job(database, row)
            text = f"{job['id']:>4}  {job['state']:<10}  {job['references']}"
            if job["pages"]:
                contents = get_pagination(row).describe(job["pieces"])
                text += f": {contents} × {job['copies']}, {job['delivered']} sheets delivered"
                text += f", {job['to_reprint']} to reprint. {_format_speed(job)}"
            print(
                json.dumps(job) if as_json else escape_surrogates(f"{text} {job['problem'] or ''}".rstrip())
            )


@app.command("cancel")
def cancel_job(job: JobId, config_path: ConfigFile) -> None:
    """Remove a job from the queue. Its remaining sheets are diverted."""
    _apply_action(config_path, job, "cancel")
    print(f"Job {job} is cancelled.")


@app.command("resume")
def resume_job(job: JobId, config_path: ConfigFile) -> None:
    """Requeue a failed or cancelled job. It continues from its last position."""
    _apply_action(config_path, job, "resume")
    print(f"Job {job} is queued again.")


@app.command("end")
def end_job(job: JobId, config_path: ConfigFile) -> None:
    """Record that the press has finished a job, so that its missing sheets become reprints."""
    is_complete = _apply_action(config_path, job, "end")
    print(f"Job {job}'s run has ended." if is_complete else f"The daemon will end job {job}'s run.")


@app.command("reprints")
def list_reprints(job: JobId, config_path: ConfigFile, as_json: JsonFlag = False) -> None:
    """List the pages to reprint, in whole mailpieces."""
    from edge.journal import jobs

    with _open_configured_journal(config_path) as database:
        row = jobs.find_job(database, job)
        reprint_count = 0
        for reprint in jobs.iterate_reprints(database, row):
            reprint_count += 1
            piece = reprint["piece_id"] or reprint["piece"] or "unknown"
            text = f"page {reprint['page']}, copy {reprint['copy']}, piece {piece}: {reprint['why']}"
            if reprint["number"]:
                text += f" (sheet {reprint['number']})"
            print(json.dumps(reprint) if as_json else text + ", to pull" * reprint["pull"])
        if not as_json:
            print(f"Job {job} is {row['state']}, with {reprint_count} to reprint.")


@app.command("pulls")
def list_pulls(job: JobId, config_path: ConfigFile, as_json: JsonFlag = False) -> None:
    """List the sheets to pull from the stack. Pulling in this order keeps the positions valid."""
    from edge.journal.jobs import find_job
    from edge.journal.pulls import iterate_pull_notices

    with _open_configured_journal(config_path) as database:
        sheet_count = 0
        for notice in iterate_pull_notices(database, find_job(database, job)):
            sheet_count += len(notice.numbers)
            print(json.dumps(vars(notice)) if as_json else notice.text)
    if not as_json:
        print(f"Job {job} has {sheet_count} to pull.")


app.command("roll")(show_roll_map)


@contextmanager
def _open_configured_journal(config_path: Path) -> Iterator[sqlite3.Connection]:
    from edge.config import load_config
    from edge.journal.database import open_journal

    with open_journal(load_config(config_path).state_dir) as database:
        yield database


def _apply_action(config_path: Path, job_id: int, action: "JobAction") -> bool:
    """Returns whether the action has taken effect, rather than being left to the daemon."""
    from edge.config import load_config
    from edge.journal.audit import get_shell_user
    from edge.journal.database import is_daemon_running, open_journal
    from edge.journal.jobs import apply_job_action

    config = load_config(config_path)
    with open_journal(config.state_dir) as database:
        apply_job_action(database, job_id, action, get_shell_user())
        if action == "resume" or is_daemon_running(config.state_dir):
            return False
        # Deferred: it imports the daemon.
        from edge.daemon.job_offline import complete_job_action

        complete_job_action(config, database, job_id)
        return True


def _format_speed(job: dict[str, Any]) -> str:
    if job["sheets_per_min"] is None:
        return ""
    belt_speed = f", or {job['top_speed_mm_s']:.0f} mm/s" if job["top_speed_mm_s"] else ""
    return f"Up to {job['sheets_per_min']:.0f} sheets a minute{belt_speed}."
