"""The daemon's own thread: takes what the sources deliver, and hands Samples to the outputs."""

import contextlib
import dataclasses
import math
import os
import queue
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from gpumond.daemon.alerts import Alerts
from gpumond.daemon.assembler import SampleAssembler
from gpumond.daemon.job_alerts import JobAlerts
from gpumond.daemon.maintenance import Maintenance
from gpumond.daemon.settings import DaemonSettings
from gpumond.daemon.state import own_identity, refuse_if_taken
from gpumond.daemon.supervisor import Connected, Message, Supervisor
from gpumond.logs.disk.directories import check_writable
from gpumond.logs.layout import host_name
from gpumond.logs.reader import last_gpu_uuids
from gpumond.logs.records.samples import next_step
from gpumond.logs.retention import Retention
from gpumond.logs.spool import Spool
from gpumond.model.alerts import JOB_HUNG
from gpumond.model.errors import NoDriverError
from gpumond.model.faults import Faults, Say
from gpumond.model.health.job_status import JobListing
from gpumond.model.metrics.catalogue import describe
from gpumond.model.samples import Sample
from gpumond.model.status import DaemonStatus, Status
from gpumond.sinks.sink import IncidentSink, Sink
from gpumond.sinks.status import StatusSink
from gpumond.sinks.tensorboard import TensorBoardSink
from gpumond.sources.children import Children
from gpumond.sources.host import HostReader
from gpumond.sources.jobs.source import JobSource
from gpumond.sources.schedule import now
from gpumond.sources.source import GpuReading, LayoutChanged, ProcessListing, SourceData, Xid

_INBOX_SIZE = 512
_LONGEST_WAIT_S = 6.0
_OVERSLEPT_S = 0.5
_STUCK_S = 30.0
_LAST_READING_S = 0.05
_STOP_S = 0.75  # which leaves time to print and to exit within the second
_EMBEDDED_STOP_S = 3.0


def held_entries(interval_s: float) -> int:
    """How many samples of each GPU to buffer while the disk fails: over an hour's worth."""
    return min(max(math.ceil(3900 / interval_s), 2_000), 40_000)


class Observer:
    """Callbacks for the daemon's progress. They run on the daemon's thread."""

    def watching(self, connection: Connected) -> None:
        """The GPUs have been found."""

    def serving(self, metrics_url: str) -> None:
        """Prometheus can scrape. Called just before `ready`."""

    def ready(self) -> None:
        """Every GPU has had its first sample, or the daemon is waiting for the driver."""

    def progress(self) -> None:
        """The daemon is up to date with its schedule. Called every few seconds at least."""


class Daemon:
    """The sampling loop. `run` works on the caller's thread until any thread calls `stop`."""

    def __init__(
        self,
        settings: DaemonSettings,
        say: Say,
        *,
        sinks: Sequence[Sink] = (),
        observer: Observer | None = None,
        embedded: bool = False,
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        self.spool: Spool | None = None
        self._settings = settings
        self._faults = Faults(say)
        self._observer = observer or Observer()
        self._wall_clock = wall_clock
        self._alerts = Alerts(settings, say)
        self._latest = StatusSink()
        self._sinks: list[Sink] = [self._latest, *sinks]
        self._inbox: queue.SimpleQueue[Message | JobListing | None] = queue.SimpleQueue()
        self._children = Children()
        self._child_pids = None if embedded else self._pids_of_children
        self._job_source: JobSource | None = None
        self._job_alerts = JobAlerts(settings.alert_hold_s)
        self._listing = JobListing()
        self._identity = None
        if settings.logdir:
            pid, logdir = os.getpid(), str(settings.logdir)
            interval_s = settings.interval_s
            self._identity = DaemonStatus(pid, own_identity(), embedded, logdir, interval_s)
        self._maintenance: Maintenance | None = None
        self._assembler: SampleAssembler | None = None
        self._ready = self._stopping = False
        self._no_driver: NoDriverError | None = None
        self._metrics_url: str | None = None
        self._progress_s = time.monotonic()
        self._end_s = math.inf
        self._stop_within_s = _EMBEDDED_STOP_S if embedded else _STOP_S

    def stop(self) -> None:
        """Safe on any thread."""
        self._stopping = True
        self._inbox.put(None)

    def status(self) -> Status:
        gpus, incidents, alerts = self._latest.read()
        source = self._assembler.source if self._assembler else None
        disk_fault = self.spool.fault if self.spool else None
        listing = self._listing
        faults = [*self._faults.standing(), *filter(None, [disk_fault]), *listing.faults]
        identity = self._identity and dataclasses.replace(
            self._identity, logging=not disk_fault, metrics_url=self._metrics_url
        )
        return Status(
            host_name(),
            time.time(),
            source,
            identity,
            gpus,
            incidents,
            faults,
            alerts,
            listing.jobs,
        )

    def run(self) -> None:
        if logdir := self._settings.logdir:
            refuse_if_taken(logdir)
            check_writable(logdir)
        if self._settings.prometheus:
            self._serve_metrics(*self._settings.prometheus)
        if self._settings.webhook:
            self._post_alerts_to(self._settings.webhook)
        self._supervisor = Supervisor(self._settings, self._children, self._faults, self._post)
        try:
            while not self._stopping and now() < self._end_s:
                self._run_once()
            if self._no_driver and not self._assembler and not self._stopping:
                raise self._no_driver
        finally:
            self._shut_down()

    def _pids_of_children(self) -> list[int]:
        return self._children.pids() + (self._job_source.pids() if self._job_source else [])

    def _gpu_uuids(self) -> list[str]:
        return [each.gpu.uuid for each in self._latest.read()[0] if each.gpu.uuid]

    def _serve_metrics(self, host: str, port: int) -> None:
        # HTTP and TLS take megabytes, so this and the webhook are imported only when asked for.
        from gpumond.sinks.prometheus.listener import listen, metrics_url
        from gpumond.sinks.prometheus.sink import PrometheusSink

        listener = listen(host, port)
        self._metrics_url = metrics_url(listener)
        exporter = PrometheusSink(
            listener,
            status=self.status,
            is_stuck=lambda: time.monotonic() - self._progress_s > _STUCK_S,
            faults=self._faults,
            dcgm_names=self._settings.dcgm_names,
        )
        self._sinks.insert(0, exporter)  # first, so its counters never lag the status

    def _post_alerts_to(self, url: str) -> None:
        from gpumond.sinks.webhook.endpoint import Endpoint
        from gpumond.sinks.webhook.sink import WebhookSink

        self._sinks.append(WebhookSink(Endpoint(url), self._faults))

    def _post(self, message: Message | JobListing) -> None:
        """Blocks while the inbox is full, so that sources skip intervals if we fall behind."""
        while self._inbox.qsize() >= _INBOX_SIZE and not self._stopping:
            time.sleep(0.01)
        self._inbox.put(message)

    def _run_once(self) -> None:
        assembler = self._assembler
        began_s = now()
        wake_s = min(began_s + _LONGEST_WAIT_S, self._end_s)
        if assembler:
            wake_s = max(min(wake_s, assembler.next_check_s), began_s)
        with contextlib.suppress(queue.Empty):
            self._handle(self._inbox.get(timeout=max(wake_s - began_s, 0)))
        if assembler and now() - wake_s > _OVERSLEPT_S:
            assembler.skip_missed_intervals()
        if self._inbox.empty():
            if assembler and now() >= assembler.next_check_s:
                assembler.mark_silent_gpus(self._supervisor.slowness_s)
            self._progress_s = time.monotonic()
            self._observer.progress()

    def _handle(self, message: Message | JobListing | None) -> None:
        match message:
            case GpuReading() | ProcessListing() | Xid() | LayoutChanged() if self._assembler:
                self._assembler.add(message)
            case Connected() if self._assembler:
                self._assembler.reconnect(message)
            case Connected():
                self._begin(message)
            case JobListing():
                self._note_jobs(message)
            case NoDriverError() if self._settings.wait:
                self._await_driver(message)
            case Exception():
                raise message

    def _await_driver(self, error: NoDriverError) -> None:
        if self._no_driver is None and self._settings.duration_s is not None:
            self._end_s = now() + self._settings.duration_s
        self._no_driver = error
        self._claim_logdir()
        self._faults.begin("driver", f"Waiting for the NVIDIA driver. {error.why}")
        self._become_ready()

    def _begin(self, connection: Connected) -> None:
        settings, logdir = self._settings, self._settings.logdir
        self._claim_logdir()
        self._faults.clear("driver", "The NVIDIA driver is here.")
        first_step, previous_uuids = 0, {}
        if logdir:
            first_step = next_step(logdir, self._wall_clock(), settings.interval_s)
            previous_uuids = last_gpu_uuids(logdir)
            self._open_logs(logdir, runs=len(connection.gpus) + 1)
        self._assembler = SampleAssembler(
            connection,
            first_step=first_step,
            previous_uuids=previous_uuids,
            host=HostReader(self._faults, self._child_pids),
            faults=self._faults,
            wall_clock=self._wall_clock,
            emit=self._emit,
            on_complete=self._interval_complete,
        )
        if settings.duration_s is not None:
            self._end_s = connection.schedule.origin_s + settings.duration_s + _LAST_READING_S
        self._observer.watching(connection)

    def _claim_logdir(self) -> None:
        if self._settings.logdir and not self._maintenance:
            self._maintenance = Maintenance(
                self._settings.logdir, self._settings, self._faults, self.status, self._inbox.put
            )
            if self._settings.prometheus or JOB_HUNG in self._settings.alerts:
                self._job_source = JobSource(
                    self._settings.logdir,
                    self._settings.interval_s,
                    self._gpu_uuids,
                    self._faults,
                    self._post,
                )

    def _open_logs(self, logdir: Path, runs: int) -> None:
        settings = self._settings
        self.spool = Spool(
            logdir,
            capacity=held_entries(settings.interval_s),
            say=self._faults.say,
            describe=describe,
            rotation=Retention(settings.keep_s, settings.max_bytes).rotation(runs),
        )
        self._sinks.append(TensorBoardSink(self.spool, settings.interval_s))

    def _emit(self, sample: Sample) -> None:
        if sample.gpu and not sample.removed:
            self._supervisor.note_health(sample.gpu, sample.up)
        sample = self._alerts.review(sample)
        for sink in self._sinks:
            try:
                sink.write(sample)
            except Exception as error:  # noqa: BLE001 - one output must not stop the others
                self._faults.begin(sink, f"{type(sink).__name__} fails: {error!r}.")
            else:
                self._faults.clear(sink, f"{type(sink).__name__} works again.")

    def _note_jobs(self, listing: JobListing) -> None:
        self._listing = listing
        if JOB_HUNG not in self._settings.alerts or not listing.is_read:
            return
        for incident in self._job_alerts.review(listing.jobs, now(), self._wall_clock()):
            self._faults.say(incident.message)
            for sink in self._sinks:
                if isinstance(sink, IncidentSink):
                    sink.announce(incident)
            if self._maintenance:
                self._maintenance.status_changed()

    def _interval_complete(self) -> None:
        self._become_ready()
        if self._maintenance:
            self._maintenance.status_changed()

    def _become_ready(self) -> None:
        if not self._ready:
            self._ready = True
            if self._maintenance:
                self._maintenance.publish_now()
            if self._metrics_url:
                self._observer.serving(self._metrics_url)
            self._observer.ready()

    def _shut_down(self) -> None:
        self._stopping, began_s = True, time.monotonic()

        def until(share: float) -> float:
            """Seconds left until `share` of the shutdown timeout has passed."""
            return max(began_s + share * self._stop_within_s - time.monotonic(), 0.01)

        if self._job_source:
            self._job_source.close(until(0.1))
        self._supervisor.close(until(0.5))
        self._children.close(until(0.6))
        if self._assembler:
            while not self._inbox.empty():
                if isinstance(message := self._inbox.get(), SourceData):
                    self._assembler.add(message)
            self._assembler.close()
        for sink in reversed(self._sinks):  # the logs first
            sink.close(until(0.95))
        if self._maintenance:
            self._maintenance.close(until(1.0))
