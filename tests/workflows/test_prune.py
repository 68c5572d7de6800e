import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from gpumond.logs import layout, stored_jobs
from gpumond.logs.entries import Entry, Header, Run
from gpumond.logs.launchers import log_exits
from gpumond.logs.records import job_records
from gpumond.logs.writer import RunWriter
from gpumond.model.errors import GpumondError
from gpumond.model.health.heartbeats import Exits
from gpumond.model.points import Ending, Launch
from gpumond.workflows.crowding import find_crowding
from gpumond.workflows.prune import prune_jobs
from tests.client.support import start_program
from tests.support.daemons import run
from tests.support.users import acting_as, as_root, shared_logdir
from tests.support.waiting import wait_until

DAY = 86_400
NO_SUCH_PID = 2**22 + 1


@pytest.fixture
def logdir(tmp_path):
    return tmp_path / "runs"


def log(logdir, path, days_ago, *, ended=True, role="job", host=None, pid=NO_SUCH_PID, **header):
    then, writer = time.time() - days_ago * DAY, RunWriter(logdir)
    target = Run(Path(path), Header(role, host or layout.host_name(), pid=pid, **header))
    writer.write(target, Entry(0, then, notes=[job_records.encode(Ending(), then)] * ended))
    writer.close()
    os.utime(layout.event_files(logdir / path)[-1], (then, then))


def prune(logdir, older_than="30d", *, dry_run=False, unfinished=False):
    said = []
    prune_jobs(logdir, older_than, dry_run=dry_run, unfinished=unfinished, say=said.append)
    return "\n".join(said)


def left(logdir, below="jobs"):
    return sorted(os.listdir(logdir / below))


def everything(top):
    return sorted(top.rglob("*"))


def days_pass(monkeypatch, days):
    later = time.time() + days * DAY
    monkeypatch.setattr(time, "time", lambda: later)


def test_old_jobs_go_and_newer_ones_and_the_daemons_runs_stay(logdir):
    log(logdir, "gpu_0", 99, role="gpu")
    for name, days_ago in {"old": 31, "new": 29}.items():
        for rank in range(2):
            log(logdir, f"jobs/{name}/rank{rank}-cpu", days_ago)
    before = everything(logdir)
    assert run("prune").returncode == run("prune", "--older-than", "3M").returncode == 2
    listing = run("prune", "--older-than", "30d", "--dry-run").stdout
    assert re.match(r"Would remove jobs/old, last .*\nWould remove 1 job .* 1 newer job", listing)
    assert everything(logdir) == before
    assert run("prune", "--older-than", "30 days").stdout.startswith("Removed jobs/old, ")
    assert everything(logdir) == [path for path in before if "old" not in path.parts]


def test_what_a_launcher_noted_goes_too(logdir, monkeypatch):
    (logdir / "jobs").mkdir(parents=True)
    log_exits(logdir, Exits(((5, -9),)), print)
    assert "Kept 1 newer job" in prune(logdir)
    days_pass(monkeypatch, 31)
    prune(logdir)
    assert everything(logdir) == [logdir / "jobs"]


def test_all_that_gpumond_run_leaves_goes(driver, logdir, monkeypatch):
    program = "from gpumond.client import timer; list(timer.steps(range(3)))"
    assert run("run", "--", sys.executable, "-c", program).returncode == 0
    days_pass(monkeypatch, 31)
    assert "Removed 1 job " in prune(logdir)
    assert left(logdir) == []


def test_a_job_that_hangs_stays_until_it_is_killed(logdir, monkeypatch):
    source = """
        import time
        from gpumond.client import timer
        list(timer.steps(range(3)))
        time.sleep(200)
    """
    with start_program(source, GPUMOND_RUN="hung") as process:
        try:
            wait_until(lambda: list(logdir.rglob("*tfevents*")))
            days_pass(monkeypatch, 31)
            assert "Kept jobs/hung: it is still running." in prune(logdir, unfinished=True)
            assert left(logdir) == ["hung"]
        finally:
            process.kill()
    prune(logdir)
    assert left(logdir) == []


@as_root
def test_a_job_in_a_container_is_found_by_its_own_pid(logdir, monkeypatch):
    if run("--pid", "--fork", "true", command=["unshare"]).returncode:
        pytest.skip("needs a PID namespace")
    pid = next(pid for pid in range(30_000, 1, -1) if not psutil.pid_exists(pid))
    inside = f"echo {pid - 1} > /proc/sys/kernel/ns_last_pid && sh -c 'echo $$; read _'; :"
    command = ["unshare", "--pid", "--fork", "sh", "-c", inside]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as container:
        if container.stdout.readline().strip() != b"%d" % pid:
            pytest.skip("cannot choose a PID")
        log(logdir, "jobs/a/rank0-cpu", 0, ended=False, pid=pid)
        days_pass(monkeypatch, 31)
        assert "still running" in prune(logdir)


def test_a_reused_pid_keeps_nothing(logdir):
    log(logdir, "jobs/a/rank0-cpu", 40, ended=False, pid=os.getpid())
    prune(logdir)
    assert left(logdir) == []


def test_an_older_process_with_its_pid_keeps_nothing(logdir, monkeypatch):
    """As the host's PID 1 has that of a job in a container, under the host's name."""
    began = psutil.Process().create_time()
    for name, later_s in {"this": 0, "later": DAY}.items():
        then, writer = began + later_s, RunWriter(logdir)
        target = Run(
            Path("jobs", name, "rank0-cpu"), Header("job", layout.host_name(), pid=os.getpid())
        )
        launch = job_records.encode(Launch(name, 1, then, "train"), then)
        writer.write(target, Entry(0, then, standing=[launch]))
        writer.close()
    for name, ended in {"ended": True, "goes_on": False}.items():
        log(logdir, f"jobs/{name}/command", 0, role="command", ended=ended, pid=os.getpid())
    days_pass(monkeypatch, 31)
    prune(logdir)
    assert left(logdir) == ["goes_on", "this"]


def test_another_hosts_job_without_an_end_goes_only_on_request(logdir):
    log(logdir, "jobs/ended/rank0-cpu", 40, host="west")
    log(logdir, "jobs/ended/rank0-worker0-cpu", 40, host="west", ended=False)
    log(logdir, "jobs/silent/rank0-cpu", 40)
    log(logdir, "jobs/silent/rank1-cpu", 40, host="west", ended=False)
    assert "Kept jobs/silent: it logged no end" in prune(logdir)
    assert (left(logdir), len(left(logdir, "jobs/silent"))) == (["silent"], 2)
    prune(logdir, unfinished=True)
    assert left(logdir) == []


def test_under_a_name_that_is_used_again_only_whole_old_launches_go(logdir):
    for run_name, days_ago in {"rank0-cpu": 90, "rank1-cpu": 90, "rank1-cpu.2": 60}.items():
        log(logdir, f"jobs/nightly/{run_name}", days_ago)
    for days_ago in (60, 1):
        log(logdir, "jobs/nightly/rank0-cpu.2", days_ago)
    assert prune(logdir).startswith("Removed one launch of jobs/nightly, last written ")
    assert left(logdir, "jobs/nightly") == ["rank0-cpu.2", "rank1-cpu.2"]


def test_a_command_that_goes_on_keeps_its_old_jobs(logdir):
    log(logdir, "jobs/sweep/command", 90, role="command", host="west", ended=False)
    log(logdir, "jobs/sweep/jobs/first/rank0-cpu", 60)
    before = everything(logdir)
    prune(logdir)
    assert everything(logdir) == before


def test_a_newer_format_stays(logdir):
    log(logdir, "jobs/a/rank0-cpu", 40, format=2)
    assert "Upgrade gpumond" in prune(logdir, unfinished=True)
    assert left(logdir) == ["a"]


def test_no_link_is_followed_and_no_file_of_the_user_is_removed(tmp_path, logdir):
    log(tmp_path, "outside/rank0-cpu", 40)
    (theirs,) = layout.event_files(tmp_path / "outside/rank0-cpu")
    log(logdir, "jobs/a/rank0-cpu", 40)
    (logdir / "jobs/linked").symlink_to(tmp_path / "outside")
    (logdir / "jobs/a/rank1-cpu").symlink_to(theirs.parent)
    (logdir / "jobs/a" / theirs.name).symlink_to(theirs)
    (logdir / "jobs/a/model.pt").touch()
    said = prune(logdir)
    assert "Kept jobs/linked: it is a link." in said
    assert "Kept what gpumond did not write in jobs/a." in said
    assert left(logdir, "jobs/a") == [theirs.name, "model.pt", "rank1-cpu"]
    (tmp_path / "other").mkdir()
    (tmp_path / "other/jobs").symlink_to(tmp_path)
    with pytest.raises(GpumondError, match="is a link"):
        prune(tmp_path / "other")
    assert theirs.exists()


def test_a_directory_that_becomes_a_link_meanwhile_is_not_followed(tmp_path, logdir):
    log(logdir, "jobs/a/rank0-cpu", 40)
    (job,) = stored_jobs.stored_jobs(logdir, layout.JOBS / "a")
    (logdir / "jobs/a").rename(tmp_path / "moved")
    (logdir / "jobs/a").symlink_to(tmp_path / "moved")
    with pytest.raises(OSError, match=r"Not a directory|symbolic links"):
        stored_jobs.delete(logdir, job)
    assert layout.event_files(tmp_path / "moved/rank0-cpu")


@as_root
def test_users_remove_their_own_jobs_and_root_everyones():
    with shared_logdir() as logdir:
        (logdir / "jobs").chmod(0o1777)
        for name, uid in {"mine": 12345, "locked": 12345, "theirs": 23456, "shut": 23456}.items():
            with acting_as(uid):
                log(logdir, f"jobs/{name}/rank0-cpu", 40)
        (logdir / "jobs/locked/rank0-cpu").chmod(0o555)
        (logdir / "jobs/shut").chmod(0o700)
        said = []
        with acting_as(12345), pytest.raises(GpumondError, match="1 job could not be removed"):
            prune_jobs(logdir, "30d", dry_run=False, unfinished=False, say=said.append)
        assert said[0] == "Cannot remove jobs/locked: Permission denied."
        assert "Kept 2 jobs of other users" in said[-1]
        assert left(logdir) == ["locked", "shut", "theirs"]
        prune(logdir)
        assert left(logdir) == []


def test_a_missing_log_directory_is_named(logdir):
    with pytest.raises(GpumondError, match="runs is not a directory"):
        prune(logdir)


@pytest.mark.parametrize("given", ["", "42", "42/node/jobs"])
def test_a_directory_above_or_below_the_right_one_is_refused(logdir, given):
    log(logdir, "42/node/jobs/a/rank0-cpu", 40)
    with pytest.raises(GpumondError, match=r"has no jobs/\. .* such as .*/runs/42/node\.$"):
        prune(logdir / given)
    assert left(logdir, "42/node/jobs") == ["a"]


@pytest.mark.parametrize("name", ["runs", "jobs"])
def test_a_daemons_directory_that_has_had_no_job_is_no_error(tmp_path, name):
    logdir = tmp_path / name
    (logdir / layout.STATE).mkdir(parents=True)
    assert prune(logdir).startswith("Removed 0 jobs")


def test_crowding_is_found_and_the_command_that_it_gives_makes_room(tmp_path):
    logdir = tmp_path / "my runs"
    assert find_crowding(logdir) is None
    for number in range(900):
        if number == 899:
            assert find_crowding(logdir) is None
        log(logdir, f"jobs/{number}/rank0-cpu", (number + 0.5) / 10)
    crowding = find_crowding(logdir)
    assert "900 event files" in crowding.finding
    _, *arguments, last = shlex.split(crowding.fix.split("`")[1])
    assert (last, run(*arguments).returncode) == ("--dry-run", 0)
    assert (len(left(logdir)), find_crowding(logdir)) == (500, None)


@pytest.mark.parametrize(
    ("crowded", "fix"),
    [
        ("gpu_0", "Give the daemon --keep or --max-size. To show all"),
        ("experiment", "900 are of other programs"),
        ("42/node/gpu_0", "900 are of other programs, or of log directories below"),
    ],
)
def test_a_few_jobs_are_not_blamed_for_other_files(logdir, crowded, fix):
    log(logdir, "jobs/a/rank0-cpu", 40)
    fill(logdir / crowded)
    assert find_crowding(logdir).fix.startswith(fix)


def test_no_prune_is_advised_that_would_remove_nothing(logdir):
    fill(logdir / "jobs/a/rank0-cpu", time.time() - 1000)
    assert find_crowding(logdir).fix == "To show all, run `ulimit -n 1800` first."


def test_doctor_says_when_to_prune(driver, logdir):
    fill(logdir / "jobs/a/rank0-cpu")
    assert re.search(
        r"limited Old logs: .* Fix: .*gpumond prune", " ".join(run("doctor").stdout.split())
    )


def fill(directory, began=1e9):
    directory.mkdir(parents=True)
    for number in range(900):
        (directory / layout.next_event_file([], began + number, "node")).touch()
