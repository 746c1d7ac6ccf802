"""A GPU's kernels are built before a job is timed, and no build blocks a running line."""

from edge.jobs.spec import JobSpec
from edge.journal import jobs
from edge.journal.database import open_journal
from tests.support.daemon_harness import create_page, wait_until
from tests.support.fake_daemon import BUILD_MESSAGE


def test_only_the_first_start_waits_for_kernel_builds(directory_line):
    harness = directory_line
    harness.configure(engines={"hang_s": 1})
    barrier = harness.directory / "building"
    barrier.touch()
    harness.start(env={"BUILD_BARRIER": str(barrier)}, wait=False)
    wait_until(lambda: harness.count_log_lines(BUILD_MESSAGE))
    assert not harness.count_log_lines("Inspecting with")
    barrier.unlink()
    wait_until(lambda: harness.count_log_lines("Inspecting with"))
    assert harness.count_log_lines("Job 1 can run at")

    barrier.touch()
    build_count = harness.count_log_lines(BUILD_MESSAGE)
    with open_journal(harness.state_dir) as database:
        jobs.load_job(database, JobSpec(references=harness.write_pages([create_page(13)], "next")), "test")
    wait_until(lambda: harness.count_log_lines(BUILD_MESSAGE) > build_count)
    harness.drop_scans(*map(create_page, range(1, 14)))
    assert harness.wait_for_reasons(13) == ["ok"] * 13
    assert not harness.count_log_lines("Job 2 can run at")
    assert not harness.list_events("alarm")
