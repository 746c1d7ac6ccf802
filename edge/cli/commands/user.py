"""`sheetgate user`: manages the console's accounts. Changes take effect immediately."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from calibration.errors import InputError
from edge.cli.commands.run import ConfigFile
from edge.console.auth.roles import Role

if TYPE_CHECKING:
    from edge.console.auth.accounts import Account

UserName = Annotated[str, typer.Argument(help="As it will stand in the audit trail.")]
app = typer.Typer(help="Add, list and remove the console's users.", no_args_is_help=True)


@app.command("add")
def add_user(name: UserName, config: ConfigFile, role: Role = Role.OPERATOR) -> None:
    """Add a user, or give one a new password and role. Off a terminal, the password is a line of input."""
    from edge.console.auth.accounts import Account, normalise_user_name

    name = normalise_user_name(name)
    if sys.stdin.isatty():
        password = typer.prompt("Password", hide_input=True, confirmation_prompt=True)
    else:
        password = sys.stdin.readline().removeprefix("\ufeff").rstrip("\r\n")
    account = Account.create(role, password)
    with _edit_accounts(config, f"{name} has a new password, and the role {role.value}.") as users:
        users[name] = account


@app.command("remove")
def remove_user(name: UserName, config: ConfigFile) -> None:
    """Remove a user, and end their sessions."""
    from edge.console.auth.accounts import normalise_user_name

    with _edit_accounts(config, f"{name} is removed.") as users:
        if users.pop(normalise_user_name(name), None) is None:
            raise InputError(f"There is no user {name!r}. `sheetgate user list` shows them all.")


@app.command("list")
def list_users(config: ConfigFile) -> None:
    """Each user's role and name."""
    from edge.config import load_config
    from edge.console.auth.accounts import Accounts

    for name, account in sorted(Accounts.read(load_config(config).state_dir).people.items()):
        print(f"{account.role.value:<11} {name}")


@contextmanager
def _edit_accounts(config: Path, audit_text: str) -> Iterator[dict[str, "Account"]]:
    """Yield the accounts by name under a lock, then save them, and audit and print `audit_text`."""
    from edge.config import load_config
    from edge.console.auth.accounts import Accounts
    from edge.journal.audit import AuditRecord, get_shell_user
    from edge.journal.database import open_journal
    from edge.updates.store import BundleStore

    state_dir = load_config(config).state_dir
    store = BundleStore(state_dir)
    store.require_owner()
    with store.acquire_lock("accounts"), open_journal(state_dir) as database:
        accounts = Accounts.read(state_dir)
        yield accounts.people
        accounts.save(state_dir)
        with database:
            AuditRecord(get_shell_user(), "user", audit_text).record(database)
    print(audit_text)
