"""Starts `python -m MODULE` as a fork of a server that has already imported the product.

Imports are nine tenths of the 4 CPU-seconds that a daemon and its workers take to start. A forked daemon has
the same process tree, signals and pipes as one from `subprocess`. Only its first workers are forked: a
restarted worker is spawned as usual, and takes as long as on a real line.
"""

import asyncio
import fcntl
import gc
import multiprocessing
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
from multiprocessing import util
from multiprocessing.connection import Connection

# Other modules are imported on first use. None of these may start a thread, which a fork would lose.
PRELOADED_MODULES = [
    "__main__",
    "edge.cli.app",
    "edge.console.server",
    "edge.daemon.service",
    "edge.formats.pdf_parts",
    "engines.inspector",
    "multiprocessing.popen_spawn_posix",
    "PIL.BmpImagePlugin",
    "PIL.GifImagePlugin",
    "PIL.PngImagePlugin",
    "scipy.interpolate",
    "tests.support.fake_daemon",
    "uvicorn.protocols.http.h11_impl",
    __name__,
]
# The inspection, gate and console processes, and three renderers. Any more are spawned.
FORKED_WORKER_COUNT = 6
MAX_MESSAGE_BYTES = 4096
MAX_PASSED_DESCRIPTORS = 16
FIRST_NON_STANDARD_DESCRIPTOR = 3


class ForkedProcess:
    """Has the interface of `subprocess.Popen`, as with `stderr=PIPE, text=True, start_new_session=True`."""

    def __init__(self, module, arguments, cwd, env):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED_MODULES)
        read_descriptor, write_descriptor = os.pipe()
        self.stderr = os.fdopen(read_descriptor)
        with Connection(write_descriptor) as stderr:
            command = [module, *map(str, arguments)]
            self._process = context.Process(target=_run_module, args=(command, cwd, env, stderr))
            self._process.start()
        self.pid = self._process.pid
        # The child's first line reports that its process group exists, and so can be signalled.
        assert self.stderr.readline() == "\n"

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._process.name, timeout)
        return self.poll()

    def send_signal(self, signal_number):
        if self.poll() is None:
            os.kill(self.pid, signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run_module(command, cwd, env, stderr):
    # Otherwise the first full collection would copy every page that is shared with the server.
    gc.freeze()
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    with stderr:
        os.dup2(stderr.fileno(), sys.stderr.fileno())
    print(file=sys.stderr, flush=True)
    module = command[0]
    sys.argv = command
    # Makes runpy execute it again, under this process's environment, without a warning.
    sys.modules.pop(module, None)
    util.spawnv_passfds = WorkerPool().spawn_worker
    runpy.run_module(module, run_name="__main__", alter_sys=True)


class WorkerPool:
    """Idle children of the daemon, which are forked before it opens any file, database or thread."""

    def __init__(self):
        self._spawn_process = util.spawnv_passfds
        self._idle_workers = []
        for _ in range(FORKED_WORKER_COUNT):
            parent_socket, child_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with child_socket:
                if (pid := os.fork()) == 0:
                    _run_worker(child_socket.fileno())
            self._idle_workers.append((pid, parent_socket))

    def spawn_worker(self, executable, command, descriptors):
        """Replaces `multiprocessing.util.spawnv_passfds`. Returns the child's PID."""
        if not self._idle_workers:
            return self._spawn_process(executable, command, descriptors)
        # The daemon starts all its workers within one iteration of the event loop.
        asyncio.get_running_loop().call_soon(self._release_idle_workers)
        pid, worker_socket = self._idle_workers.pop()
        with worker_socket:
            socket.send_fds(worker_socket, [pickle.dumps((command, descriptors))], descriptors)
        return pid

    def _release_idle_workers(self):
        while self._idle_workers:
            pid, worker_socket = self._idle_workers.pop()
            worker_socket.close()
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _run_worker(socket_descriptor):
    """Receive a `python -c` command, and run it with only the descriptors that it would inherit."""
    exit_code = 1
    try:
        sys.stdin.close()
        os.closerange(FIRST_NON_STANDARD_DESCRIPTOR, socket_descriptor)
        os.closerange(socket_descriptor + 1, os.sysconf("SC_OPEN_MAX"))
        with socket.socket(fileno=socket_descriptor) as parent_socket:
            message, received, *_ = socket.recv_fds(parent_socket, MAX_MESSAGE_BYTES, MAX_PASSED_DESCRIPTORS)
        if not message:
            return
        command, descriptors = pickle.loads(message)
        # A received descriptor may have the number that another one must get.
        copies = [fcntl.fcntl(source, fcntl.F_DUPFD, max(*descriptors, *received) + 1) for source in received]
        util.close_fds(*received)
        for copy, descriptor in zip(copies, descriptors, strict=True):
            os.dup2(copy, descriptor)
        util.close_fds(*copies)
        *_, program, flag = command
        sys.argv = ["-c", flag]
        exec(program, {})
    except SystemExit as exit_request:
        exit_code = exit_request.code
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(exit_code)
