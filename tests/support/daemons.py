"""Running the real `gpumond` command, and watching what it writes."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from gpumond.logs.reader import read_run
from tests.support.waiting import wait_until

CHECKOUT = Path(__file__).parents[2]
COMMAND = (sys.executable, "-m", "gpumond")


def environment(**extra):
    path = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **extra}


def run(*arguments, command=COMMAND, env=None, **options):
    return subprocess.run(
        [*command, *map(str, arguments)],
        env=environment(**(env or {})),
        capture_output=True,
        text=True,
        timeout=200,
        **options,
    )


def run_python(code, **options):
    return run("-c", code, command=[sys.executable], **options)


def signal_another_thread(pid, number):
    """Given a thread's id, Linux signals the whole process and hands the signal to that thread."""
    os.kill(min(thread.id for thread in psutil.Process(pid).threads() if thread.id != pid), number)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def suspend(process):
    """SIGSTOP goes to one thread, and the others run on until that one has had a turn."""

    def has_stopped():
        with contextlib.suppress(psutil.NoSuchProcess):  # a thread that has just ended
            states = {psutil.Process(thread.id).status() for thread in process.threads()}
            return states == {psutil.STATUS_STOPPED}

    process.suspend()
    wait_until(has_stopped)


class DaemonProcess:
    """`gpumond start`, with all that it prints going to the file `transcript`."""

    def __init__(self, logdir, transcript, arguments, command=COMMAND, env=None, **options):
        self.logdir = Path(logdir)
        self._transcript = transcript
        with transcript.open("w") as file:
            self.popen = subprocess.Popen(
                [*command, "start", "--logdir", str(logdir), *map(str, arguments)],
                env=environment(**(env or {})),
                **{"stdout": file, "stderr": subprocess.STDOUT, **options},
            )
        self.pid = self.popen.pid
        self.process = psutil.Process(self.pid)

    @property
    def output(self):
        return self._transcript.read_text()

    def entries(self, gpu=0):
        return list(read_run(self.logdir / (gpu if isinstance(gpu, str) else f"gpu_{gpu}")))

    def values(self, tag, gpu=0):
        return [entry.scalars[tag] for entry in self.entries(gpu) if tag in entry.scalars]

    def records(self, kind, gpu=0):
        return [record for entry in self.entries(gpu) for record in entry.records(kind)]

    def wait(self, condition):
        def checked():
            assert self.popen.poll() is None, f"it has exited:\n{self.output}"
            return condition()

        return wait_until(checked, describe=lambda: self.output)

    def wait_for_text(self, text, count=1):
        self.wait(lambda: self.output.count(text) >= count)

    def next_entries(self, count=1, gpu=0, where=lambda entry: True):
        """Wait for `count` entries that are written from now on, and are as `where` asks."""
        seen = len(self.entries(gpu))

        def enough():
            fresh = [entry for entry in self.entries(gpu)[seen:] if where(entry)]
            return fresh[:count] if len(fresh) >= count else None

        return self.wait(enough)

    def next_up(self, count=1, gpu=0):
        return self.next_entries(count, gpu, lambda entry: entry.scalars.get("health/up") == 1)

    def next_down(self, count=1, gpu=0):
        return self.next_entries(count, gpu, lambda entry: entry.scalars.get("health/up") == 0)

    def stop(self, number=signal.SIGTERM):
        self.popen.send_signal(number)
        return self.popen.wait(60)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            self.popen.kill()
        self.popen.wait()
