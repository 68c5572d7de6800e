"""The exporter: samples feed its counters, and scrapes read those and the daemon's status."""

import gzip
import math
import socket
import time
from collections.abc import Callable
from http import HTTPStatus

from gpumond.model.faults import Faults
from gpumond.model.samples import GpuKey, Sample
from gpumond.model.status import Status
from gpumond.sinks.prometheus.figures import GpuTotals, accumulated
from gpumond.sinks.prometheus.page import CONTENT_TYPE, render
from gpumond.sinks.prometheus.server import Response, Server

_PAGE_LIFE_S = 0.25


class PrometheusSink:
    def __init__(
        self,
        listener: socket.socket,
        *,
        status: Callable[[], Status],
        is_stuck: Callable[[], bool],
        faults: Faults,
        dcgm_names: bool,
    ) -> None:
        self._status = status
        self._is_stuck = is_stuck
        self._faults = faults
        self._dcgm_names = dcgm_names
        self._totals: dict[GpuKey, GpuTotals] = {}
        self._page = self._gzipped = b""
        self._expires_s = -math.inf
        self._server = Server(listener, self._respond)

    def write(self, sample: Sample) -> None:
        if sample.gpu is None:
            return
        key = sample.gpu.key
        self._totals[key] = accumulated(self._totals.get(key, GpuTotals()), sample)
        if sample.removed:
            del self._totals[key]

    def close(self, timeout_s: float) -> None:
        self._server.close(timeout_s)

    def _respond(self, path: str, takes_gzip: bool) -> Response:
        if path not in ("/metrics", "/healthz"):
            return Response(HTTPStatus.NOT_FOUND, b"gpumond serves /metrics and /healthz.\n")
        if self._is_stuck():  # old samples must not be served as current
            return Response(HTTPStatus.SERVICE_UNAVAILABLE, b"The daemon is stuck.\n")
        if path == "/healthz":
            return Response(HTTPStatus.OK, b"ok\n")
        try:
            self._refresh()
        except Exception as error:  # noqa: BLE001 - said once, rather than for every scrape
            self._faults.begin("metrics", f"Cannot serve metrics: {error!r}.")
            return Response(HTTPStatus.INTERNAL_SERVER_ERROR, b"See `gpumond status`.\n")
        self._faults.clear("metrics", "Serving metrics again.")
        body = self._gzipped if takes_gzip else self._page
        return Response(HTTPStatus.OK, body, CONTENT_TYPE, takes_gzip)

    def _refresh(self) -> None:
        """However many clients ask, the page is built only a few times a second."""
        if time.monotonic() >= self._expires_s:
            self._page = render(self._status(), self._totals, self._dcgm_names)
            self._gzipped = gzip.compress(self._page, compresslevel=1)
            self._expires_s = time.monotonic() + _PAGE_LIFE_S
