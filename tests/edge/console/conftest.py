import re
from contextlib import ExitStack, closing

import httpx
import pytest
from typer.testing import CliRunner

from edge.cli.commands import user
from simulator.controller import Controller
from tests.support.browser import open_chromium
from tests.support.daemon_harness import DEFAULT_TIMEOUT_S, DaemonHarness, create_page, wait_until

# With the stand-in engine a defect's score is its contrast / 255, so these are on either side of THRESHOLD.
THRESHOLD = 0.3
FAINT_CONTRAST = 60
STRONG_CONTRAST = 110
# A near miss at the position of a recent defect would be rejected.
FAINT_POSITION = (40, 10)


def create_blotted_page(number, contrast=STRONG_CONTRAST, position=(10, 40)):
    """Return page `number` with a 4 × 4 blot whose top left corner is at `position` (x, y)."""
    pixels = create_page(number).astype(int)
    (x, y) = position
    patch = pixels[y : y + 4, x : x + 4]
    patch += contrast * (1 - 2 * (patch > 127))
    return pixels.astype("uint8")


def add_user(harness, name, role):
    arguments = ["add", name, "--role", role, "--config", str(harness.config_path)]
    assert CliRunner().invoke(user.app, arguments, input=f"{name}'s password\r\n").exit_code == 0


def get_console_url(harness):
    start_count = harness.count_log_lines("Inspecting with")
    wait_until(lambda: harness.count_log_lines("The console is at") >= start_count, "the console")
    return re.findall(r"The console is at (\S+)/\n", "".join(harness.log))[-1].replace("0.0.0.0", "127.0.0.1")


def create_client(harness, **options):
    return httpx.Client(
        base_url=get_console_url(harness), timeout=DEFAULT_TIMEOUT_S, trust_env=False, **options
    )


def configure_line(harness, page_count=12, console=(), **settings):
    harness.write_pages(map(create_page, range(1, page_count + 1)))
    job = {"references": "references", "recipe": {"sensitivity": {"threshold": THRESHOLD}}}
    harness.configure(**{"console": {"port": 0, **dict(console)}, "evidence_mb": 50, "job": job, **settings})
    harness.device = Controller(harness.directory / "gate")


@pytest.fixture(scope="module")
def running_line(tmp_path_factory):
    """A harness shared by a module. Page 2 had a defect, page 3 was a near miss, and page 5 is missing."""
    with closing(DaemonHarness(tmp_path_factory.mktemp("harness"))) as harness:
        (harness.directory / "library").mkdir()
        configure_line(harness, console={"library": "library"})
        harness.drop_scans(
            create_page(1),
            create_blotted_page(2),
            create_blotted_page(3, FAINT_CONTRAST, FAINT_POSITION),
            create_page(4),
            create_page(6),
        )
        harness.start()
        harness.wait_for_records(5)
        with create_client(harness) as harness.api:
            wait_until(lambda: harness.api.get("/api/sheets/3").json()["pictures"], "the evidence")
            yield harness
    print("".join(harness.log))


@pytest.fixture(scope="module")
def browser():
    with open_chromium() as chromium:
        yield chromium


@pytest.fixture
def open_tab(browser):
    """Return a function that opens a 1024 × 600 tab with its own cookies. Script errors fail the test."""
    violations = []

    def open_in_new_context(has_touch=False):
        options = {"viewport": {"width": 1024, "height": 600}, "locale": "en-US", "timezone_id": "UTC"}
        context = contexts.enter_context(closing(browser.new_context(has_touch=has_touch, **options)))
        context.set_default_timeout(1000 * DEFAULT_TIMEOUT_S)
        tab = context.new_page()
        tab.on("pageerror", lambda error: violations.append(error))
        tab.on(
            "console", lambda message: "Content Security" in message.text and violations.append(message.text)
        )
        tab.on("request", lambda request: "//127.0.0.1:" in request.url or violations.append(request.url))
        return tab

    with ExitStack() as contexts:
        yield open_in_new_context
    assert not violations


@pytest.fixture
def tab(open_tab):
    return open_tab()
