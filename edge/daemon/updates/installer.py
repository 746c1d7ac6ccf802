"""The installer process, which installs one bundle at low priority beside a running line."""

from multiprocessing.connection import Connection
from pathlib import Path

from edge.config import DaemonConfig
from edge.ipc.rpc import RpcServer
from edge.journal.audit import DAEMON_USER
from edge.updates.audit_outbox import Requester

REQUESTER = Requester(f"{DAEMON_USER} (drop folder)")


class Installer(RpcServer):
    def install(self, config: DaemonConfig, file: Path) -> list[str]:
        from edge.updates import install

        install.lower_process_priority()
        return install.install_bundle(config, file, requester=REQUESTER)


def serve_installer(connection: Connection) -> None:
    Installer(connection).serve()
