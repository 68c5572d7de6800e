"""The git commit that the program runs from.

It is read from git's files: a child process would disturb the program, and git may be absent.
"""

import contextlib
import re
import sys
from pathlib import Path

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def program_commit() -> str | None:
    """Of the checkout that holds the script. For an installed one, of the working directory's."""
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(script.parts)
    if is_installed or script.suffix != ".py":
        return commit_at(Path())
    return commit_at(script.parent)


def commit_at(directory: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        directory = directory.resolve()
        for folder in (directory, *directory.parents):
            if (folder / ".git").exists():
                commit = _head(folder / ".git")
                return commit if _COMMIT.fullmatch(commit) else None
    return None


def _head(git: Path) -> str:
    if git.is_file():  # a worktree or a submodule
        git = git.parent / _text(git).removeprefix("gitdir: ")
    head = _text(git / "HEAD")
    if not head.startswith("ref: "):
        return head
    branch = head.removeprefix("ref: ")
    if (git / "commondir").is_file():
        git = git / _text(git / "commondir")
    if (git / branch).is_file():
        return _text(git / branch)
    packed = (line.partition(" ") for line in _text(git / "packed-refs").splitlines())
    return next((commit for commit, _, name in packed if name == branch), "")


def _text(path: Path) -> str:
    return path.read_text("utf-8", "surrogateescape").strip()
