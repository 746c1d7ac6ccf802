"""`sheetgate run` and `sheetgate safe`."""

from pathlib import Path
from typing import Annotated

import typer

ConfigFile = Annotated[
    Path, typer.Option("--config", metavar="FILE", help="The daemon's YAML configuration.")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]


def run(config_path: ConfigFile) -> None:
    """Inspect sheets and drive the gate until stopped."""
    from edge.config import load_config
    from edge.daemon.service import run_daemon

    run_daemon(load_config(config_path))


def safe(config_path: ConfigFile) -> None:
    """Release the gate's relays, so that it diverts. systemd runs this after every stop."""
    from edge.formats.typed_yaml import load_yaml
    from edge.gates.config import GateOnlyConfig, RelayConfig
    from edge.gates.process import release_relays

    gate = load_yaml(config_path, GateOnlyConfig).gate
    if isinstance(gate, RelayConfig):
        release_relays(gate)
        print(f"Released the relays on {gate.port}.")
    else:
        print("There are no relays to release.")
