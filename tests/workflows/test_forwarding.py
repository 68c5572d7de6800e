"""A signal reaches the command once, however the processes involved are scheduled."""

import textwrap

import pytest

from tests.support.daemons import run_python

# Signals that are blocked stay so through exec. It names each one, and ends at SIGUSR2.
COMMAND = """
import os, signal, sys
while (number := signal.sigwait({signal.SIGUSR1, signal.SIGUSR2})) != signal.SIGUSR2:
    print(number.name, flush=True)
    os.write(int(sys.argv[1]), b".")
"""

PROGRAM = """
import os, signal, sys, threading, time
import psutil
from gpumond.workflows import forwarding

heard, telling = os.pipe()
os.set_inheritable(telling, True)
start_command = forwarding.start_command

def start_with_signals_blocked(*arguments):
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGUSR2])
    child = start_command(*arguments)
    signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return child

def signal_the_group():
    os.killpg(0, signal.SIGUSR1)
    os.read(heard, 1)

def finish():
    os.kill(os.getpid(), signal.SIGUSR2)

def run(on_start):
    forwarder.run([sys.executable, "-c", {command!r}, str(telling)], os.environ, on_start)

forwarding.start_command = start_with_signals_blocked
forwarder = forwarding.SignalForwarder()
"""

CASES = {
    "before the command starts": """
        os.killpg(0, signal.SIGUSR1)
        while forwarder._events.empty():
            time.sleep(0.01)
        run(lambda pid: finish())
    """,
    "just after it has started": """
        run(lambda pid: (signal_the_group(), finish()))
    """,
    "while our shell gets no turn": """
        def on_start(pid):
            (shell,) = (child for child in psutil.Process().children() if child.pid != pid)
            shell.suspend()
            signal_the_group()
            threading.Timer(3 * forwarding._WAIT_S, lambda: (shell.resume(), finish())).start()
        run(on_start)
    """,
}


@pytest.mark.parametrize("when", CASES)
def test_a_signal_to_the_group_reaches_the_command_once(when):
    program = PROGRAM.format(command=COMMAND) + textwrap.dedent(CASES[when])
    done = run_python(program, start_new_session=True)
    assert (done.stdout, done.stderr) == ("SIGUSR1\n", "")
