"""`sheetgate backup`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from edge.cli.commands.run import ConfigFile

app = typer.Typer(help="Back up a line in one archive, and restore it on a spare.", no_args_is_help=True)


@app.command()
def create(config: ConfigFile, output: Annotated[Path, typer.Option(metavar="FILE.zip")]) -> None:
    """Save the configuration, calibrations, recipes, decors and journal. Safe on a running line."""
    from edge.commissioning.backup.archive import create_backup
    from edge.config import load_config

    manifest = create_backup(load_config(config), output)
    print(f"{output}: {len(manifest.files)} files, {output.stat().st_size / 1e6:.1f} MB. Keep it private.")


@app.command()
def restore(
    archive: Annotated[Path, typer.Argument(help="From `sheetgate backup create`.")],
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Where the configuration goes.", show_default="as before"),
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Rename conflicting files first.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Don't ask to confirm the destination paths.")] = False,
) -> None:
    """Restore a backup on this host. A refusal changes nothing."""
    from calibration.errors import InputError
    from edge.commissioning.backup.restore import restore_backup
    from edge.config import load_config
    from edge.config_validation import check_configured_files

    def confirm_paths(paths: list[Path]) -> None:
        if paths and not yes:
            print("The archive would write to:", *(f"  {str(path)!r}" for path in paths), sep="\n")
            print("Do you trust the archive, and are these paths correct? [y/N]", flush=True)
            if not sys.stdin.readline().strip().lower().startswith("y"):
                raise InputError(f"{archive} was not restored. Answer yes, or add `--yes`.")

    config_path, manifest = restore_backup(archive, config, replace, confirm_paths)
    print(
        f"Restored {len(manifest.files)} files from {manifest.made[:16]}. The configuration is {config_path}."
    )
    try:
        check_configured_files(load_config(config_path))
    except InputError as error:
        print(f"Remaining configuration errors (a backup holds no pages):\n{error}")
    if manifest.bundle:
        print(f"The line used bundle {manifest.bundle}. Install it with `sheetgate engines install`.")
    print("Next, run `sheetgate doctor`. If the scanner has changed, calibrate it.")
