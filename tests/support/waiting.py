"""Waiting on conditions instead of sleeping."""

import time


def wait_until(condition, timeout_s=60.0, describe=lambda: ""):
    """Return the first true value of `condition()`. The limit is for hangs, not for speed."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s. {describe()}"
        time.sleep(0.02)
    return value
