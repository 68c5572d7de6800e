"""Job names that cannot be used as they are."""

import json
import os
import sys
from pathlib import Path

import pytest

from gpumond.logs import jobs
from gpumond.logs.entries import Header
from tests.support.daemons import run, run_python
from tests.support.users import acting_as, as_root, shared_logdir

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere names are always Unicode")


@pytest.fixture
def shared():
    with shared_logdir() as logdir:
        yield logdir


def claim(logdir, uid, rank=0):
    said = []
    wanted = jobs.job_run(Header("job", "node", job="baseline", rank=rank), None, 1, None)
    with acting_as(uid):
        path = jobs.Claims(logdir, said.append).place(wanted).path
    assert (logdir / path).stat().st_uid == uid
    return path.relative_to("jobs").as_posix(), said


@as_root
@pytest.mark.parametrize("mode", [0o1777, 0o775])
@pytest.mark.parametrize("first", [0, 12345])
def test_a_second_user_of_a_name_gets_one_directory_for_all_ranks(shared, first, mode):
    (shared / "jobs").chmod(mode)
    assert claim(shared, first) == ("baseline/rank0-cpu", [])
    path, (said,) = claim(shared, 23456)
    assert path == "baseline+23456/rank0-cpu"
    assert said.endswith(f"is another user's. Logging to {shared}/jobs/baseline+23456 instead.")
    assert claim(shared, 23456, rank=1)[0] == "baseline+23456/rank1-cpu"
    assert claim(shared, first)[0] == "baseline/rank0-cpu.2"


@as_root
def test_another_users_link_or_file_under_the_name_is_passed_by(shared):
    (shared / "jobs").chmod(0o1777)
    (shared / "target").mkdir()
    (shared / "target").chmod(0o777)
    with acting_as(12345):
        (shared / "jobs/baseline").symlink_to(shared / "target")
        (shared / "jobs/baseline+23456").touch()
    assert claim(shared, 23456)[0] == "baseline+23456.2/rank0-cpu"
    assert not os.listdir(shared / "target")


@as_root
def test_a_jobs_directory_that_is_not_shared_is_an_error(shared):
    with pytest.raises(PermissionError):
        claim(shared, 23456)


@on_linux
def test_a_name_that_the_locale_lacks_is_logged_with_a_message():
    program = r"""if True:
        from gpumond.client import timer
        timer.configure(run="\u5b9e\u9a8c")
        for _ in timer.steps(range(3)):
            with timer("\u524d\udcff"):
                timer.count(**{"\u8bcd\udcff": 1})
    """
    done = run_python(program, env=ASCII)
    assert "This locale (ascii) cannot write '\\u5b9e\\u9a8c' in a path" in done.stderr
    assert os.listdir("runs/jobs") == ["_u5b9e_u9a8c"]
    job = json.loads(run("report", "--json", env=ASCII).stdout)["job"]
    assert (job["name"], job["ranks"][0]["steps"]) == ("实验", 3)
    for arguments in (["report", "--html", "page.html"], ["export", "--csv", "-"]):
        assert run(*arguments, env=ASCII).returncode == 0


@on_linux
def test_a_log_directory_that_the_locale_lacks_is_refused_with_a_message():
    Path("settings.toml").write_text('logdir = "日志"', encoding="utf-8")
    done = run("start", "--config", "settings.toml", env=ASCII)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "This locale (ascii) cannot write the log directory" in done.stderr


def test_output_that_the_locale_lacks_is_escaped():
    Path("日志").mkdir()
    done = run("prune", "--logdir=日志", "--older-than=1d", env={"PYTHONIOENCODING": "latin-1"})
    assert (done.returncode, done.stderr) == (0, "")
    assert "\\u65e5\\u5fd7" in done.stdout
