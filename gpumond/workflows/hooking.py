"""Having each Python of a command time its training, and saying why where one cannot."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from gpumond.model.faults import Say
from gpumond.model.printing.text import printable
from gpumond.startup.sitecustomize import FOLDER, NOTES_VARIABLE

_POLL_S = 1.0


def hook_variables() -> Mapping[str, str]:
    path = os.pathsep.join(filter(None, [FOLDER, os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "GPUMOND_STARTUP": FOLDER}


@contextlib.contextmanager
def hooking_python(say: Say) -> Iterator[Mapping[str, str]]:
    """Gives the command's further variables. What its processes note is said soon, and once."""
    with contextlib.ExitStack() as stack:
        variables = dict(hook_variables())
        with contextlib.suppress(OSError):  # without a temporary directory, nothing is said
            notes = stack.enter_context(tempfile.NamedTemporaryFile(prefix="gpumond-")).name
            variables[NOTES_VARIABLE], is_over = notes, threading.Event()
            reader = threading.Thread(target=_say_notes, args=(Path(notes), is_over, say))
            reader.start()
            stack.callback(reader.join)
            stack.callback(is_over.set)
        yield variables


def _say_notes(notes: Path, is_over: threading.Event, say: Say) -> None:
    said: set[str] = set()
    is_last = False
    while not is_last:
        is_last = is_over.wait(_POLL_S)
        with contextlib.suppress(OSError):
            for line in notes.read_text(errors="replace").splitlines():
                if line not in said:
                    said.add(line)
                    say(printable(line))
