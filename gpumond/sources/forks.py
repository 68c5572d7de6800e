"""Descriptors that a forked child, such as a DataLoader worker, must not keep.

A child that held the daemon's lock, or the helper's pipe, would keep them alive after our death.
"""

import os

_private: set[int] = set()


def keep_from_forks(descriptor: int) -> None:
    _private.add(descriptor)


def forget(descriptor: int) -> None:
    """Call this before closing the descriptor."""
    _private.discard(descriptor)


def _replace_in_child() -> None:
    # Point them at /dev/null. Closing would free numbers that the child's objects close later.
    while _private:
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, _private.pop(), inheritable=False)
        os.close(nothing)


os.register_at_fork(after_in_child=_replace_in_child)
