"""Reporting the service's state to systemd: the sd_notify protocol."""

import contextlib
import os
from collections.abc import MutableMapping
from socket import AF_UNIX, SOCK_DGRAM, socket

from gpumond.sources.schedule import RateLimiter


class SystemdNotifier:
    """An sd_notify client. It does nothing unless NOTIFY_SOCKET is set."""

    def __init__(self, environment: MutableMapping[str, str] = os.environ) -> None:
        # Removed from the environment, so that child processes cannot notify systemd.
        address = environment.pop("NOTIFY_SOCKET", "")
        watchdog_us = environment.pop("WATCHDOG_USEC", "")
        watched_pid = environment.pop("WATCHDOG_PID", str(os.getpid()))
        self._address = "\0" + address[1:] if address.startswith("@") else address
        watched = watchdog_us.isdecimal() and watched_pid == str(os.getpid())
        self._watchdog_limiter = RateLimiter(int(watchdog_us) / 4e6) if watched else None

    def send(self, *assignments: str) -> None:
        if self._address:
            with contextlib.suppress(OSError), socket(AF_UNIX, SOCK_DGRAM) as s:
                s.setblocking(False)
                s.sendto("\n".join(assignments).encode(errors="replace"), self._address)

    def feed_watchdog(self) -> None:
        if self._watchdog_limiter and self._watchdog_limiter.is_due():
            self.send("WATCHDOG=1")
