"""Soak-test the real daemon against relays on a pseudo-terminal: `python -m benchmarks.soak`.

Exits 1 unless every sheet is accounted for, memory and descriptors stay flat, and writes are on time.
"""

import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from simulator.pages import compose_page
from simulator.relays import LcusRelays
from tests.support.daemon_harness import DaemonHarness, create_page, wait_until

# More pages than the daemon keeps rendered, so that rendering is part of the load.
PAGE_COUNT = 50
FAULTY_EVERY = 20
FIRST_FAULTY_INDEX = 7
TRAVEL_S = 1.0
LEAD_S = 0.02
MAX_LAG_MS = 5.0
MAX_GROWTH_MB = 8.0
MAX_NEW_DESCRIPTORS = 4


def read_resource_usage(harness: DaemonHarness) -> dict[str, tuple[float, int]]:
    """Return (resident megabytes, open descriptor count), keyed by process name."""
    usage = {}
    for name, pid in harness.get_pids().items():
        resident_kb = Path(f"/proc/{pid}/status").read_text().partition("VmRSS:")[2].split()[0]
        usage[name] = int(resident_kb) / 1000, len(list(Path(f"/proc/{pid}/fd").iterdir()))
    return usage


def main(
    sheets: Annotated[int, typer.Option(min=200)] = 20_000,
    period_ms: Annotated[float, typer.Option(min=60)] = 150,
    networks: Annotated[
        bool, typer.Option(help="Inspect with the shipped models, or by comparing pixels.")
    ] = True,
) -> None:
    rng = np.random.default_rng(0)
    pages = [compose_page(rng, (128, 128)).artwork if networks else create_page(n) for n in range(PAGE_COUNT)]
    with tempfile.TemporaryDirectory() as directory, closing(DaemonHarness(Path(directory))) as harness:
        harness.write_pages(pages)
        gate = {
            "type": "lcus",
            "baud": 115_200,
            "belt_speed_mm_s": 1000,
            "sheet_pitch_mm": period_ms,
            "deliver": {"channel": 1, "distance_mm": 1000 * TRAVEL_S},
            "heartbeat": {"channel": 2, "timeout_ms": period_ms - 26},
            "lead_ms": 1000 * LEAD_S,
            "pulse_ms": 25,
        }
        job = {"references": "references", "copies": -(-sheets // PAGE_COUNT)}
        harness.configure(
            live=True, gate=gate, job=job, evidence_mb=1, scan_buffers=24, engines={"threads": 1}
        )
        harness.device = LcusRelays(harness.directory / "gate")
        harness.start(networks=networks)
        wait_until(lambda: harness.device.contacts.moves and (harness.directory / "scanner").exists())
        starts_s = time.monotonic() + 1 + np.arange(sheets) * period_ms / 1000
        faulty_mask = np.arange(sheets) % FAULTY_EVERY == FIRST_FAULTY_INDEX
        for index, start_s in enumerate(starts_s.tolist()):
            scan = pages[index % PAGE_COUNT].copy()
            if faulty_mask[index]:
                scan[24:44, 24:44] = np.where(scan[24:44, 24:44] < 128, 255, 0)
            time.sleep(max(0, start_s - time.monotonic()))
            harness.send_scan(scan, start_s)
            if index == sheets // 5:
                initial_usage = read_resource_usage(harness)
        time.sleep(TRAVEL_S)
        final_usage = read_resource_usage(harness)
        records = harness.wait_for_records(sheets)
        harness.stop()
        opened_s = np.array(
            [at_s for at_s, channel, is_closed in harness.device.contacts.moves if channel == 1 and is_closed]
        )

    # From the relays' log: the sheet index of each pulse, and the pulse's lag.
    due_s = starts_s + TRAVEL_S - LEAD_S
    pulsed_indices = np.searchsorted(due_s, opened_s + 0.001) - 1
    outcomes = np.array([record["outcome"] for record in records])
    lags_ms = {
        "written": np.array([record["write_lag_ms"] for record in records if "write_lag_ms" in record]),
        "heard by the relays": 1000 * (opened_s - due_s[pulsed_indices]),
    }
    print(f"{sheets} sheets: {dict(Counter(record['reason'] for record in records))}")
    print(f"outcomes: {dict(Counter(outcomes.tolist()))}")
    for name, lags in lags_ms.items():
        print(
            name
            + ": median {:.2f} ms late, p99 {:.2f}, worst {:.2f}".format(*np.percentile(lags, [50, 99, 100]))
        )
    for name, (megabytes, final_count) in final_usage.items():
        initial_mb, initial_count = initial_usage[name]
        print(f"{name}: {initial_mb:.1f} -> {megabytes:.1f} MB, {initial_count} -> {final_count} descriptors")
    growth = np.array([np.subtract(final_usage[name], initial_usage[name]) for name in initial_usage])
    checks = {
        "one record a sheet": [record["number"] for record in records] == list(range(1, sheets + 1)),
        "no faulty sheet delivered": not faulty_mask[pulsed_indices].any(),
        "the journal agrees with the relays": set(np.flatnonzero(outcomes == "delivered"))
        <= set(pulsed_indices)
        <= set(np.flatnonzero(outcomes != "diverted")),
        "most good sheets delivered": (outcomes[~faulty_mask] == "delivered").mean() > 0.9,
        "no process restarted": not harness.count_log_lines("is being restarted"),
        "memory flat": growth[:, 0].max() < MAX_GROWTH_MB,
        "descriptors flat": growth[:, 1].max() <= MAX_NEW_DESCRIPTORS,
        "writes on time": np.percentile(lags_ms["written"], 99) < MAX_LAG_MS,
    }
    for name, passed in checks.items():
        print(f"{'ok    ' if passed else 'FAILED'} {name}")
    raise typer.Exit(0 if all(checks.values()) else 1)


if __name__ == "__main__":
    typer.run(main)
