"""`FileMatcher` against simulated timelines, in which each scan file's sheet (its owner) is known."""

import random

import pytest

from edge.daemon.sheets.file_matching import FileMatcher, Interval, PageEvidence

TOLERANCE_S = 0.05
DEADLINE_S = 2.0
PAUSE_S = 7.0
POLL_S = 0.02
FOREIGN = -1


def run_timeline(frames_s, files, is_static, has_counter=True):
    """Return the owner of the file on which each passed sheet passed. `files` are (time, owner) pairs."""
    matcher = FileMatcher(0, TOLERANCE_S, PAUSE_S)
    files = sorted(files)
    owners = {}
    announced_count = 0
    first_undecided = 0
    for index, (written_s, owner) in enumerate(files):
        written = Interval(written_s - POLL_S, written_s)
        later = (
            Interval(files[index + 1][0] - POLL_S, files[index + 1][0]) if index + 1 < len(files) else None
        )
        now_s = written_s
        while True:
            while announced_count < len(frames_s) and frames_s[announced_count] <= now_s:
                frame_s = frames_s[announced_count]
                matcher.add_sheet(announced_count, Interval(frame_s - 0.01, frame_s))
                announced_count += 1
            following = later if later and later.latest_s <= now_s else None
            decision_s = matcher.get_decision_time_s(written, following, DEADLINE_S / 2)
            if decision_s <= now_s:
                break
            now_s = decision_s
        first_undecided = max(first_undecided, sum(frame_s + DEADLINE_S < now_s for frame_s in frames_s))
        match = matcher.match_file(
            f"scan{owner + 7:04}" if has_counter else "scan", written, following, first_undecided
        )
        if match is None:
            continue
        evidence = PageEvidence.INCONCLUSIVE
        if match.number >= first_undecided and not match.contested:
            in_sequence = is_static or owner == match.number
            if match.needs_page_in_sequence and not in_sequence:
                evidence = PageEvidence.CONTRADICTS
            elif not match.needs_distinct_page:
                owners[match.number] = owner
            elif not is_static:
                evidence = PageEvidence.CONFIRMS
                owners[match.number] = owner
        first_undecided = max(first_undecided, match.number + 1)
        matcher.record_result(match, evidence)
    return owners


def create_timeline(rng, fault, period_s, latency_s, sheet_count=40, fault_index=12):
    """Two sheets are fed alone, as when a line starts, and the rest at `period_s`."""
    frames_s = [0.0, 3.0, *(6 + index * period_s + rng.uniform(0, 0.01) for index in range(sheet_count - 2))]
    times_s = [frame_s + latency_s + rng.uniform(0, 0.03) for frame_s in frames_s]
    if fault == "delayed":
        times_s[fault_index] += rng.uniform(0.1, 4)
    elif fault == "stalled":
        resume_s = times_s[fault_index] + rng.uniform(0.1, 4)
        for index in range(fault_index, sheet_count):
            times_s[index] = max(times_s[index], resume_s + 0.03 * (index - fault_index))
    elif fault == "slower":
        added_s = rng.uniform(0.1, 0.8)
        times_s[fault_index:] = [time_s + added_s for time_s in times_s[fault_index:]]
    elif fault == "reordered":
        times_s[fault_index] = times_s[fault_index + 1] + rng.uniform(0.001, 0.1)
    files = [(time_s, index) for index, time_s in enumerate(times_s)]
    if fault == "lost":
        del files[fault_index]
    elif fault == "extra":
        files.append((frames_s[fault_index] + rng.uniform(0, period_s), FOREIGN))
    return frames_s, files


@pytest.mark.parametrize("is_static", [False, True], ids=["distinct pages", "identical pages"])
@pytest.mark.parametrize("fault", [None, "lost", "delayed", "stalled", "reordered", "extra"])
def test_no_sheet_passes_on_another_file_and_the_line_recovers(fault, is_static):
    for seed in range(150):
        rng = random.Random(seed)
        period_s = rng.uniform(0.3, 3)
        latency_s = rng.uniform(0.05, 0.9)
        owners = run_timeline(*create_timeline(rng, fault, period_s, latency_s), is_static)
        assert all(number == owner for number, owner in owners.items()), seed
        assert set(range(40) if fault is None else range(35, 40)) <= owners.keys(), seed


def test_a_lasting_rise_in_latency_is_not_treated_as_a_lost_file():
    for seed in range(150):
        rng = random.Random(seed)
        timeline = create_timeline(rng, "slower", rng.uniform(0.3, 3), rng.uniform(0.05, 0.9))
        for is_static in (True, False):
            owners = run_timeline(*timeline, is_static)
            assert all(number == owner for number, owner in owners.items()), seed
        assert set(range(35, 40)) <= owners.keys(), seed


def test_files_that_always_follow_the_next_frame_pass_nothing_of_a_static_job():
    frames_s = [2.2 * index for index in range(20)]
    files = [(frame_s + 2.5, index) for index, frame_s in enumerate(frames_s)]
    assert run_timeline(frames_s, files, is_static=True) == {}


def test_a_pause_resolves_the_ambiguity_after_a_lost_first_file():
    frames_s = [0, 1, 2, 20, 21]
    files = [(frame_s + 0.2, index) for index, frame_s in enumerate(frames_s)][1:]
    assert run_timeline(frames_s, files, is_static=True) == {3: 3, 4: 4}


def test_identical_pages_without_a_name_counter_pass_nothing_after_a_lost_file():
    timeline = create_timeline(random.Random(0), "lost", period_s=1, latency_s=0.2)
    assert list(run_timeline(*timeline, is_static=True, has_counter=False)) == list(range(12))


@pytest.mark.parametrize(("latency_s", "is_certain"), [(0.7, True), (0.2, False)])
def test_after_missed_frames_only_a_file_at_the_stored_latency_needs_no_distinct_page(latency_s, is_certain):
    matcher = FileMatcher(0, TOLERANCE_S, PAUSE_S, latencies_s=[0.7] * 8)
    matcher.add_sheet(9, Interval(99.99, 100), after_gap=True)
    written = Interval(100 + latency_s - POLL_S, 100 + latency_s)
    match = matcher.match_file("scan", written, None, first_undecided=9)
    assert (match.number, match.needs_page_in_sequence) == (9, True)
    assert match.needs_distinct_page != is_certain
