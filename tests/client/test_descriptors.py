"""Programs that run out of file descriptors, or close ours."""

import sys
from pathlib import Path

import pytest

from gpumond.logs.layout import event_files
from gpumond.logs.reader import read_run
from gpumond.model.points import Ending
from tests.client.support import calls, logged, only_run, run_program

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")

START = """
import contextlib, os, resource
from gpumond.client import timer

def region():
    with timer("x") as timed:
        pass
    return timed

@contextlib.contextmanager
def exhausted(spare=0):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(spare):
        os.close(taken.pop())
    yield
    for each in taken:
        os.close(each)
"""


@pytest.mark.parametrize("spare", [0, 1, 2])
def test_a_log_that_began_without_descriptors_is_whole_in_the_end(logdir, spare):
    out, err = run_program(f"""{START}
with exhausted({spare}):
    for _ in range(3):
        region()
        was_written = timer.flush()
print(was_written, timer.flush())
""")
    assert out.split()[1] == "True"
    assert spare or (out.split()[0], err.count("Cannot write")) == ("False", 1)
    assert calls(only_run(logdir)) == {"x": 3}


def test_what_is_dropped_before_the_log_begins_is_counted(logdir):
    out, _ = run_program(f"""{START}
timer.session.system.held_points = 2
with exhausted():
    for _ in range(5):
        region()
        timer.flush()
print(timer.flush())
""")
    assert out == "False\n"
    assert calls(only_run(logdir)) == {"x": 2}
    notes = [note for entry in read_run(only_run(logdir)) for note in entry.records("dropped")]
    assert sum(note["entries"] for note in notes) == 3


def test_a_program_that_dies_of_having_no_descriptors_is_logged_as_failed(logdir):
    source = f"""{START}
region()
timer.flush()
with exhausted():
    more = [open("more", "w") for _ in range(9)]  # a probe may have given one back
"""
    run_program(source, status=1)
    assert logged(only_run(logdir), Ending) == [Ending("OSError")]


def test_descriptors_that_the_program_closed_and_reused_stay_its_own(logdir):
    out, err = run_program(f"""{START}
timer.session.system.runs_probes = False  # one of them may be amid a file of /proc
region()
timer.flush()
os.closerange(3, 64)
own = [open(f"own{{n}}", "w") for n in range(8)]
print(region().result().rss_delta_mib is not None, timer.flush())
timer.close()
for file in own:
    file.write("mine")
    file.close()
""")
    assert (out, err.count("Cannot")) == ("True True\n", 0)
    assert [path.read_text() for path in Path().glob("own*")] == ["mine"] * 8
    assert calls(only_run(logdir)) == {"x": 2}
    assert len(event_files(only_run(logdir))) == 1
