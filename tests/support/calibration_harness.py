"""Helpers for calibration tests: a simulated line, and drivers for the real command line."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
from typer.testing import CliRunner

from edge.cli.app import app
from edge.commissioning.calibration.virtual_line import VirtualSource
from edge.formats.images import write_image
from simulator.line import Line
from simulator.pages import Page
from tests.support.daemon_harness import ROOT
from tests.support.inspection_harness import create_letter_page

SIZE_MM = (127, 200.152)
SIZE_PX = (500, 788)


def create_source(seed=3, transport=(), press=(), **scanner):
    """Return a `VirtualSource` whose transport, press and scanner have the given field overrides."""
    line = Line.draw(seed)
    overrides = {
        "scanner": {"jpeg_quality": None, "streakiness": 0} | scanner,
        "transport": transport,
        "press": press,
    }
    changed = {name: replace(getattr(line, name), **dict(changes)) for name, changes in overrides.items()}
    return VirtualSource(replace(line, **changed), SIZE_MM, seed)


def create_job_page():
    return Page(create_letter_page(size_px=SIZE_PX).artwork, 100)


def save_image(path, pixels, dpi=100):
    write_image(path, np.ascontiguousarray(pixels), dpi)
    return path


def run_sheetgate(*arguments, status=0, **options):
    """Run the command in this process and return its output. An `InputError` propagates to the caller."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return result.stdout


def run_interactively(arguments, *responses):
    """Run `sheetgate calibrate` in a subprocess, and return its exit status and output.

    Each of `responses` is (pattern, reply). An output line gets the reply of the first pattern that matches
    it. A callable reply is called, and a reply of None sends nothing.
    """
    command = [sys.executable, "-m", "edge", "calibrate", *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    output_lines = []
    with subprocess.Popen(command, cwd=ROOT, text=True, bufsize=1, **pipes) as process:
        try:
            for line in process.stdout:
                output_lines.append(line)
                reply = next((reply for pattern, reply in responses if re.search(pattern, line)), None)
                if (reply := reply() if callable(reply) else reply) is not None:
                    process.stdin.write(f"{reply}\n")
                is_unanswered_prompt = reply is None and line.endswith("]\n")
                assert len(output_lines) < 2000 and not is_unanswered_prompt, "".join(output_lines[-40:])
        except BaseException:
            process.kill()
            raise
    return process.returncode, "".join(output_lines)
