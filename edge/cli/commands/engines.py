"""`sheetgate engines`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from edge.cli.commands.options import PrecisionChoice
from edge.cli.commands.run import ConfigFile, JsonFlag

app = typer.Typer(help="Make, install and roll back signed bundles of models.", no_args_is_help=True)
ModelsDirectory = Annotated[
    Path | None,
    typer.Argument(
        metavar="[DIR]", help="A directory that `sheetgate train` wrote.", show_default="the shipped models"
    ),
]


@app.command("keygen")
def generate_keys(
    output: Annotated[Path, typer.Option(metavar="NAME", help="Writes NAME.key and NAME.pub.")],
) -> None:
    """Make a key pair for signing bundles."""
    from engines.bundle.keys import generate_key_pair

    private_key_path, public_key_path = generate_key_pair(output)
    print(f"{private_key_path} signs bundles: keep it secret, and off the appliance.")
    print(f"{public_key_path} goes in each appliance's `engines.trusted_keys`.")


@app.command("build")
def build_engines(
    output: Annotated[Path, typer.Option(metavar="FOLDER", help="A new directory, for `pack --prebuilt`.")],
    models: ModelsDirectory = None,
    precision: PrecisionChoice = PrecisionChoice.int8,
) -> None:
    """Build TensorRT engines on this device, so that identical devices can skip the build."""
    from engines.bundle.packing import prebuild_engines
    from engines.runtime.manifest import SHIPPED_MODELS

    print(f"{output}: engines for {prebuild_engines(models or SHIPPED_MODELS, precision.value, output)}")


@app.command("pack")
def create_bundle(
    key: Annotated[Path, typer.Option(metavar="NAME.key", help="From `sheetgate engines keygen`.")],
    version: Annotated[int, typer.Option(min=1, max=2**53, help="Higher than that of any earlier bundle.")],
    output: Annotated[Path, typer.Option(metavar="BUNDLE", help="The file to write.")],
    models: ModelsDirectory = None,
    prebuilt: Annotated[
        list[Path] | None, typer.Option(metavar="FOLDER", help="From `sheetgate engines build`; repeatable.")
    ] = None,
) -> None:
    """Sign models, their threshold and known-answer sheets into one file."""
    from calibration.errors import InputError
    from engines.bundle import packing
    from engines.bundle.keys import read_private_key
    from engines.runtime.manifest import SHIPPED_MODELS

    signing_key = read_private_key(key)
    if output.suffix in (".key", ".pub") or output.resolve() == key.resolve():
        raise InputError(
            f"--output {output} names a key file, which is never overwritten. Choose another name."
        )
    refusal = packing.pack_bundle(models or SHIPPED_MODELS, signing_key, version, output, prebuilt or ())
    print(f"{output}: bundle {version}, {output.stat().st_size / 1e6:.1f} MB")
    if refusal:
        typer.echo(f"Warning: expect appliances to refuse it: {refusal}", err=True)


@app.command("install")
def install_bundle_file(
    bundle: Annotated[Path, typer.Argument(help="From `sheetgate engines pack`.")],
    config: ConfigFile,
    now: Annotated[bool, typer.Option("--now", help="Change between two sheets, not between jobs.")] = False,
    allow_older: Annotated[
        bool, typer.Option("--allow-older", help="Accept a lower version than the active one.")
    ] = False,
) -> None:
    """Verify a bundle, test it on this device and make it active. Safe on a running line."""
    from edge.config import load_config
    from edge.journal.database import is_daemon_running
    from edge.updates.install import install_bundle, lower_process_priority

    settings = load_config(config)
    if is_daemon_running(settings.state_dir):
        lower_process_priority()
    print(*install_bundle(settings, bundle, now, allow_older), sep="\n")
    switch_time = "between two sheets" if now else "between jobs"
    is_running = is_daemon_running(settings.state_dir)
    print(f"It is active. The daemon takes it up {switch_time if is_running else 'when it starts'}.")


@app.command("rollback")
def roll_back_bundle(config: ConfigFile) -> None:
    """Go back to the previous bundle. A running daemon changes between two sheets."""
    from edge.config import load_config
    from edge.journal.audit import get_shell_user
    from edge.updates.audit_outbox import Requester, roll_back_active_bundle
    from edge.updates.store import BundleStore

    state_dir = load_config(config).state_dir
    BundleStore(state_dir).require_owner()
    print(roll_back_active_bundle(state_dir, Requester(get_shell_user()), "by command"))


@app.command("path")
def print_models_directory(
    config: ConfigFile,
    version: Annotated[
        int | None, typer.Option(help="An installed bundle.", show_default="the active one")
    ] = None,
) -> None:
    """Print the directory of the line's models, for the `--models` of `inspect`, `tune` and `evaluate`."""
    from calibration.errors import InputError
    from edge.config import load_config
    from edge.updates.store import BundleStore

    store = BundleStore(load_config(config).state_dir)
    state = store.read_state()
    bundle = next((bundle for bundle in state.bundles if bundle.version == version), None)
    if version is not None and bundle is None:
        raise InputError(
            f"{store.directory}: there is no bundle {version}. `sheetgate engines list` shows them all."
        )
    print(store.get_models_directory(bundle or state.active))


@app.command("list")
def list_bundles(config: ConfigFile, as_json: JsonFlag = False) -> None:
    """List the installed bundles, in order of installation."""
    from edge.config import load_config
    from edge.journal.database import is_daemon_running
    from edge.updates.retuning import find_stale_thresholds, list_retuning_notes
    from edge.updates.store import BundleStore

    settings = load_config(config)
    state = BundleStore(settings.state_dir).read_state()
    is_running = is_daemon_running(settings.state_dir)
    for bundle in state.bundles:
        is_active = bundle is state.active
        is_in_use = is_running and bundle.folder == state.in_use
        if as_json:
            record = bundle.model_dump(exclude={"folder"}) | {"active": is_active, "in_use": is_in_use}
            print(json.dumps(record | {"retune": list(find_stale_thresholds(settings, bundle))}))
            continue
        flags = {
            "active": is_active,
            "in use": is_in_use,
            "waiting for the daemon": is_active and is_running and not is_in_use,
            "on trial": is_active and bundle.on_trial,
            f"rolled back {bundle.rolled_back}": bundle.rolled_back,
        }
        description = ", ".join(name for name, is_set in flags.items() if is_set) or "kept"
        prebuilt = "".join(f"; prebuilt for {target}" for target in bundle.prebuilt)
        install_date = bundle.installed[:10]
        print(f"{bundle.version:>7}  installed {install_date}, key {bundle.signer}: {description}{prebuilt}")
    if not as_json:
        for note in list_retuning_notes(settings, state.active):
            print(note)
        if state.active is None:
            print("No bundle is active, so the shipped models are.")
