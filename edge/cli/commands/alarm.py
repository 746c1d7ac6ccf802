"""`sheetgate alarm`: the active alarms, and their acknowledgement."""

import json
from typing import Annotated

import typer

from edge.cli.commands.run import ConfigFile, JsonFlag

app = typer.Typer(help="List and acknowledge alarms.", no_args_is_help=True)


@app.command("list")
def list_alarms(config: ConfigFile, as_json: JsonFlag = False) -> None:
    """The active alarms. With the daemon stopped, only those that await acknowledgement."""
    from edge.config import load_config
    from edge.journal.alarms import read_alarms
    from edge.journal.database import is_daemon_running, open_journal

    state_dir = load_config(config).state_dir
    running = is_daemon_running(state_dir)
    with open_journal(state_dir) as database:
        alarms = [alarm for alarm in read_alarms(database).values() if running or alarm.latched]
    for alarm in alarms:
        if as_json:
            print(json.dumps({"name": alarm.name, "text": alarm.text, "latched": alarm.latched}))
        else:
            print(f"{alarm.name}: {alarm.text}{' It stays until it is acknowledged.' * alarm.latched}")
    if not alarms and not as_json:
        print("No alarm is active.")


@app.command("acknowledge")
def acknowledge_alarm(
    name: Annotated[str, typer.Argument(help="The alarm's name, from `alarm list`.")], config: ConfigFile
) -> None:
    """Clear a latched alarm, once its remedy has been carried out."""
    from edge.config import load_config
    from edge.journal import alarms
    from edge.journal.audit import get_shell_user
    from edge.journal.database import open_journal

    with open_journal(load_config(config).state_dir) as database:
        alarm = alarms.acknowledge_alarm(database, name, get_shell_user())
    print(f"Acknowledged {alarm.name}: {alarm.text}")
