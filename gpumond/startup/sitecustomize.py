"""Waits for a program to import torch, and only then brings in gpumond.

Any Python may run this, down to 2.7 and without gpumond. So its types are in comments, and it
imports only what `site` has imported already.
"""

import os
import sys

MYPY = False
if MYPY:
    from typing import Any, Callable

FOLDER = os.path.dirname(os.path.abspath(__file__))
NOTES_VARIABLE = "GPUMOND_NOTES"  # names a file of lines, each of which `run` says once
OFF = ("0", "false", "no", "off")


def is_wanted():
    # type: () -> bool
    return os.environ.get("GPUMOND_AUTO", "").strip().lower() not in OFF


class _ImportWatch(object):
    """A finder that finds nothing itself. It leaves no trace on the module."""

    def __init__(self, name, callback):
        # type: (str, Callable[[], None]) -> None
        self._name = name
        self._callback = callback

    def find_module(self, name, path=None):
        # type: (str, Any) -> None
        """Python 2 asks this. It is too old, whatever follows."""
        if name == self._name and sys.version_info[0] < 3:
            self._finish()

    def find_spec(self, name, path=None, target=None):
        # type: (str, Any, Any) -> Any
        if name != self._name or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module") and not isinstance(spec.loader, type):
                    self._watch(spec.loader)
                return spec
        return None

    def _watch(self, loader):
        # type: (Any) -> None
        execute = loader.exec_module

        def execute_and_tell(module):
            # type: (Any) -> None
            vars(loader).pop("exec_module", None)
            execute(module)
            if module.__name__ == self._name:
                self._finish()

        loader.exec_module = execute_and_tell

    def _finish(self):
        # type: () -> None
        if self in sys.meta_path:
            # A new list, since an import in another thread may be going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            self._callback()


def after_import(name, callback):
    # type: (str, Callable[[], None]) -> None
    """Call back as soon as a module has been imported, which may be now."""
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _ImportWatch(name, callback))


def _instrument():
    # type: () -> None
    if sys.version_info < (3, 10):
        _note("is too old to be timed. Train with Python 3.10 or later, and install gpumond there.")
        return
    try:
        __import__("gpumond.client.auto").client.auto.instrument()
    except Exception as error:  # noqa: BLE001 - the program has to run as it would have
        source = os.path.dirname(os.path.dirname(FOLDER))
        if not os.path.exists(os.path.join(source, "pyproject.toml")):
            source = "(gpumond's source or wheel)"
        advice = "Run: " + sys.executable + " -m pip install " + source
        _note("cannot import gpumond's timer (" + str(error) + "), so it is not timed. " + advice)


def _note(text):
    # type: (str) -> None
    try:
        with open(os.environ[NOTES_VARIABLE], "a") as notes:
            notes.write(sys.executable + " " + text + "\n")
    except (KeyError, EnvironmentError, ValueError):
        pass


def watch():
    # type: () -> None
    if is_wanted():
        after_import("torch", _instrument)


def _give_way():
    # type: () -> None
    """Run the sitecustomize that this one hides, and leave it or nothing in its place."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
    _kept.append(sys.modules.pop("sitecustomize"))
    __import__("sitecustomize")  # `site` takes the ImportError of there being none as usual


_kept = []  # type: list[Any]  # Python 2 empties a module that nothing refers to

if __name__ == "sitecustomize":
    watch()
    _give_way()
