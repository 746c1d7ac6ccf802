"""The table of the daemon's child processes. Each is named `sg-<name>` in `ps`."""

import signal

from edge.config import DaemonConfig
from edge.console.process import serve_console
from edge.daemon.inspection.server import serve_inspection
from edge.daemon.rendering.server import serve_renderer
from edge.daemon.updates.installer import serve_installer
from edge.gates.process import serve_gate
from edge.inspection.factory import InspectorFactory
from edge.ipc.rpc import WorkerProcess

GATE_STOP_TIMEOUT_S = 3.0


class ProcessTable:
    def __init__(self, config: DaemonConfig, factory: InspectorFactory) -> None:
        self._config = config
        self.inspection = WorkerProcess("inspection", serve_inspection, (config, factory))
        renderer_names = [
            "renderer",
            *(f"renderer-{number}" for number in range(2, config.renderer_count + 1)),
        ]
        self.renderers = [WorkerProcess(name, serve_renderer, (config, factory)) for name in renderer_names]
        # The gate process outlives the daemon just long enough to release its relays.
        self.gate = WorkerProcess(
            "gate", serve_gate, (config.gate, config.accepts_sheet_frames), parent_death_signal=signal.SIGCONT
        )
        self.console = WorkerProcess("console", serve_console, (config,))

    @staticmethod
    def create_installer() -> WorkerProcess:
        """The installer is not resident: one is started for each bundle."""
        return WorkerProcess("installer", serve_installer, ())

    def start_all(self) -> None:
        self.inspection.start()
        for renderer in self.renderers:
            renderer.start()
        if self._config.gate:
            self.gate.start()
        if self._config.console:
            self.console.start()

    def stop_all(self) -> None:
        self.gate.stop(timeout_s=GATE_STOP_TIMEOUT_S)
        self.inspection.stop()
        for renderer in self.renderers:
            renderer.stop()
        self.console.stop()
