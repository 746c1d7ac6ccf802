"""Every configuration error names its file, key and remedy."""

import sqlite3
from contextlib import closing

import pytest

from calibration import store
from calibration.errors import InputError
from edge.config import load_config
from engines.bundle.keys import generate_key_pair
from tests.support.daemon_harness import create_page

MINIMAL_CONFIG = """\
state_dir: state
calibration: scanner.cal
scanner: {type: folder, path: incoming}      # files once whole
job: {references: references}
gate: {type: tagged, port: /dev/ttyUSB0, deadline_ms: 2000}
console: {port: 8080}
engines: {trusted_keys: [release.pub]}
"""
RELAY_SETTINGS = "belt_speed_mm_s: 1000, sheet_pitch_mm: 400, deliver: {channel: 1, distance_mm: 900}"
NESTED_ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_minimal_configuration_loads_in_any_encoding_and_newline_style(harness, encoding, newline):
    harness.config_path.write_text(MINIMAL_CONFIG.replace("incoming", "Eingänge"), encoding, newline=newline)
    config = load_config(harness.config_path)
    assert config.scanner.path == harness.directory / "Eingänge" and config.state_dir == harness.state_dir
    assert config.engines.trusted_keys == (harness.directory / "release.pub",)
    assert (str(config.gate.port), config.deadline_s, config.scanner.framing) == ("/dev/ttyUSB0", 2, "belt")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("deadline_ms", "deadline", r"line 5: gate.deadline: unknown key. Did you mean deadline_ms\?"),
        (", deadline_ms: 2000", "", "line 5: gate.deadline_ms: missing"),
        ("2000", "2s", "gate.deadline_ms: '2s' is invalid. It must be a number"),
        ("2000", ".nan", "gate.deadline_ms: .* finite"),
        ("tagged", "taged", "unknown type 'taged'. Use one of 'tagged'"),
        ("references}", "references, copies: 0}", "job.copies: 0 is invalid"),
        ("references}", "2024}", "job.references: 2024 is not text. Put it in quotes"),
        (
            "references}",
            "r, recipe: {sensitivity: {treshold: 1}}}",
            "job.recipe.sensitivity.treshold: unknown",
        ),
        ("console: {port: 8080}", "state_dir: other", "line 6: state_dir: given twice"),
        ("job: {", "\tjob: {", "line 4: .* indent with spaces"),
        ("gate:", "#", "gate: missing"),
        (
            "path: incoming}",
            "path: incoming, framing: web}\nreprints: {hot_folder: press}",
            "would duplicate",
        ),
        ("state_dir: state", "state_dir:", "state_dir: has no value"),
        ("state_dir: state", "state_dir:\N{NO-BREAK SPACE}state", "no-break spaces"),
        pytest.param(MINIMAL_CONFIG, "#" * 1_000_001, "over 1 MB", id="long"),
        pytest.param(MINIMAL_CONFIG, NESTED_ALIASES, "50,000 keys", id="aliases"),
        (MINIMAL_CONFIG, "", "it has no keys"),
        (MINIMAL_CONFIG, "{}", "scanner: missing"),
        (MINIMAL_CONFIG, "\0", "not readable as YAML"),
        ("tagged, port: /dev/ttyUSB0, deadline_ms: 2000", f"lcus, port: p, {RELAY_SETTINGS}", "relays latch"),
        (
            "tagged, port: /dev/ttyUSB0, deadline_ms: 2000",
            f"modbus, port: p, {RELAY_SETTINGS}",
            "relays latch",
        ),
        (
            "tagged, port: /dev/ttyUSB0, deadline_ms: 2000",
            f"lcus, port: p, {RELAY_SETTINGS}, heartbeat: {{channel: 2, timeout_ms: 500}}",
            "can stay open for 700 ms, but sheets come every 400 ms",
        ),
        (
            "tagged, port: /dev/ttyUSB0, deadline_ms: 2000",
            f"modbus, pulse: waveshare, port: p, {RELAY_SETTINGS}",
            "Use a live scanner",
        ),
    ],
)
def test_an_invalid_configuration_is_refused_with_its_location(harness, old, new, message):
    harness.config_path.write_text(MINIMAL_CONFIG.replace(old, new))
    with pytest.raises(InputError, match=f"sheetgate.yaml.*{message}"):
        load_config(harness.config_path)


def test_check_names_every_missing_file_and_then_none(harness, sheetgate):
    harness.config_path.write_text(
        MINIMAL_CONFIG.replace("incoming", "scans").replace("/dev/ttyUSB0", "gate")
    )
    with pytest.raises(
        InputError, match=r"(?s)scanner.path: .*calibration: .*job: .*references.*release.pub"
    ):
        sheetgate("check")
    (harness.directory / "scans").mkdir()
    generate_key_pair(harness.directory / "release")
    store.write_calibration_file(store.Calibration(), harness.directory / "scanner.cal")
    harness.write_pages([create_page(1)])
    output = sheetgate("check")
    assert "no mistakes" in output
    assert not harness.state_dir.exists()


def test_a_newer_or_damaged_journal_is_refused_and_not_modified(harness, sheetgate):
    harness.configure()
    assert sheetgate("report", "--json") == ""
    harness.state_dir.mkdir()
    with closing(sqlite3.connect(harness.state_dir / "journal.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="format is 99"):
        sheetgate("report")
    (harness.state_dir / "journal.sqlite").write_bytes(b"torn" * 100)
    with pytest.raises(InputError, match="not a database"):
        sheetgate("report")
    assert (harness.state_dir / "journal.sqlite").read_bytes() == b"torn" * 100
