"""The client's runs in the log directory."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpumond.client.aggregate.pace import pace_of
from gpumond.client.cuda.streams import Device
from gpumond.client.cuda.torch_calls import loaded_torch
from gpumond.client.process.signals import signals_blocked
from gpumond.client.settings import Settings
from gpumond.client.system import System
from gpumond.client.warnings import say
from gpumond.logs.disk.descriptors import require_free_descriptor
from gpumond.logs.disk.sharing import is_shared
from gpumond.logs.entries import Entry, Header, Record, Run
from gpumond.logs.records import job_records
from gpumond.model.captures import CaptureNote
from gpumond.model.health.heartbeats import Failure, HangEnded, Heartbeat, Stacks
from gpumond.model.metrics import client_tags
from gpumond.model.points import Ending, Launch, OutOfMemory, Point
from gpumond.model.region_stats import TIMES, Measure, RegionStats, Site

DETAIL_EVERY_POINTS = 16


@dataclass
class _OpenRun:
    """What has been written to one run."""

    rank: int
    world_size: int | None
    launch: Record
    full_detail_points: int
    step: int = 0
    points: int = 0
    written: dict[str, tuple[int, int]] = field(default_factory=dict)  # tag to step and point
    histograms: dict[Site, RegionStats] = field(default_factory=lambda: defaultdict(RegionStats))

    def due_scalars(self, scalars: Mapping[str, float], step: int) -> dict[str, float]:
        """A tag's step must rise, or TensorBoard hides its earlier points."""
        due = {}
        for tag, value in scalars.items():
            last_step, last_point = self.written.get(tag, (-1, -DETAIL_EVERY_POINTS))
            can_wait = self.points >= self.full_detail_points and client_tags.is_detail(tag)
            is_recent = self.points - last_point < DETAIL_EVERY_POINTS
            if step > last_step and not (can_wait and is_recent):
                due[tag] = value
                self.written[tag] = step, self.points
        return due

    def thinned(self, point: Point) -> Point:
        """Histograms are most of a point's size, so a long run writes them less often."""
        if point.captured_s is not None:  # a reader passes over its steps
            return point
        self.points += 1
        if self.points <= self.full_detail_points or self.points % DETAIL_EVERY_POINTS == 0:
            return self.with_held_histograms(point)
        for site, stats in point.regions.items():
            for name in TIMES:
                measure = getattr(stats, name)
                getattr(self.histograms[site], name).merge(Measure(buckets=measure.buckets))
                measure.buckets = {}
        return point

    def with_held_histograms(self, point: Point) -> Point:
        regions, self.histograms = self.histograms, defaultdict(RegionStats)
        for site, stats in point.regions.items():
            regions[site].merge(stats)
        return replace(point, regions=regions)


class JobRuns:
    """A run for each of the process's devices."""

    def __init__(self, system: System, logdir: Path, settings: Settings) -> None:
        require_free_descriptor()  # or an import might fail halfway
        # These take a tenth of a second to import, which a timer that does not log is spared.
        from gpumond.client.process.identity import Identity
        from gpumond.logs import jobs
        from gpumond.logs.spool import Spool

        self.identity = Identity(settings.run, settings.rank)
        self.now = system.unix_time()  # when what is being written was handed over
        self.dropped = 0  # before the next entry
        self.is_private: bool | None = None  # known once something has been written
        self.run_directory: Path | None = None  # likewise: the first of the newest part
        self._placed_part = -1
        self._system = system
        self._process = system.read_facts()
        self._job_run = jobs.job_run
        self._directory = logdir / jobs.job_directory(self.identity.job)
        self._is_announced = self.identity.worker is not None
        self._runs: dict[Device | None, _OpenRun] = {}
        self._part = 0
        self._is_resting = False
        self._logdir = logdir
        self._claims = jobs.Claims(logdir, say)
        self._latest_steps: Point | None = None
        with signals_blocked():
            self.spool = Spool(
                logdir,
                capacity=system.held_points,
                say=say,
                describe=client_tags.describe,
                place=self._place,
            )

    def write(
        self, device: Device | None, step: int, scalars: Mapping[str, float], point: Point | None
    ) -> None:
        run = self._run(device)
        run.step = step
        if point and point.steps and point.captured_s is None:
            self._latest_steps = point
        due = run.due_scalars(scalars, step)
        self._put(device, run, due, [run.thinned(point)] if point else [])
        if self._is_resting and point:
            self._put_ending(device, run, Ending())

    def set_resting(self, is_resting: bool) -> None:
        """At rest, a run stands as ended, until a later point takes that back."""
        self._is_resting = is_resting
        for device, run in self._runs.items():
            if is_resting:
                self._put_ending(device, run, Ending())
            else:
                self._put(device, run, {}, [Point(self.now, self.now, {})])

    def note(self, device: Device | None, value: OutOfMemory | CaptureNote) -> None:
        run = self._run(device)
        self._put(device, run, {}, [value])
        if self._is_resting:
            self._put_ending(device, run, Ending())

    def beat(
        self,
        device: Device | None,
        heartbeat: Heartbeat,
        news: Stacks | HangEnded | None,
        *,
        may_begin: bool,
    ) -> None:
        if not self._is_resting and (may_begin or self._runs):
            heartbeat = replace(heartbeat, pace=pace_of(self._latest_steps))
            self._put(device, self._run(device), {}, [news, heartbeat] if news else [heartbeat])

    def note_failure(self, device: Device | None, failure: Failure) -> None:
        """A message may hold the program's data."""
        if not self.is_private:
            failure = replace(failure, message=None)
        self._put(device, self._run(device), {}, [failure])

    def end_runs(self, ending: Ending) -> None:
        for device in list(self._runs):
            self._end(device, ending)

    def _place(self, run: Run) -> Run:
        """On the disk's thread."""
        placed = self._claims.place(run)
        if self.is_private is None:
            self.is_private = not is_shared(self._logdir)
        if (part := getattr(run, "part", 0)) > self._placed_part:
            self._placed_part, self.run_directory = part, self._logdir / placed.path
        return placed

    def _end(self, device: Device | None, ending: Ending) -> None:
        self._put_ending(device, self._runs.pop(device), ending)

    def _put_ending(self, device: Device | None, run: _OpenRun, ending: Ending) -> None:
        now = self.now
        rest = [run.with_held_histograms(Point(now, now, {}))] if run.histograms else []
        self._put(device, run, {}, [*rest, ending])

    def _run(self, device: Device | None) -> _OpenRun:
        identity = self.identity
        if device in self._runs and self._runs[device].rank != identity.rank:
            self._end(device, Ending())
        if not self._runs:
            self._part += 1
        if device not in self._runs:
            launch = Launch(
                launch=identity.launch,
                part=self._part,
                process_began=self._process.began,
                program=identity.program,
                rendezvous=identity.rendezvous,
                worker=identity.worker,
                torch=getattr(loaded_torch(), "__version__", None),
                gpu_memory_mib=device.memory_mib if device else None,
                cpus=self._process.cpus,
                ram_mib=self._process.ram_mib,
                commit=self._process.commit,
            )
            record = job_records.encode(launch, self.now)
            self._runs[device] = _OpenRun(
                identity.rank, identity.world_size, record, self._system.full_detail_points
            )
        return self._runs[device]

    def _put(
        self,
        device: Device | None,
        run: _OpenRun,
        scalars: Mapping[str, float],
        values: list[job_records.JobValue],
    ) -> None:
        if not self._is_announced:
            self._is_announced = True
            say(f"Logging to {self._directory}")
        header = Header(
            role="job",
            host=self._process.host,
            gpu_index=device.number if device else None,
            gpu_uuid=device.uuid if device else None,
            gpu_name=device.name if device else None,
            job=self.identity.job,
            rank=run.rank,
            world_size=run.world_size,
            pid=self._process.pid,
        )
        target = self._job_run(
            header, device.index if device else None, self._part, self.identity.worker
        )
        notes = [job_records.encode(value, self.now) for value in values]
        entry = Entry(run.step, self.now, scalars, notes, standing=[run.launch])
        self.spool.put(target, entry, self.dropped)
        self.dropped = 0
