"""The client's runs in the log directory. Nothing here waits for the disk unless asked to."""

import dataclasses
import os
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gpumond.client.gpus import Gpu
from gpumond.client.notices import say
from gpumond.client.settings import Settings
from gpumond.client.torch_calls import loaded_torch
from gpumond.logs import job_records
from gpumond.logs.entries import Entry, Header, Record
from gpumond.logs.layout import host_name
from gpumond.model import client_tags
from gpumond.model.points import Ending, Launch, OutOfMemory, Point
from gpumond.model.region_stats import TIMES, Measure, RegionStats, Site

FULL_DETAIL_POINTS = 300
DETAIL_EVERY_POINTS = 16
HELD_POINTS = 600  # for each run, while the disk is full, slow or gone


@dataclass
class _Pen:
    """What has been written to one run."""

    rank: int
    world_size: int | None
    launch: list[Record]
    step: int = 0
    points: int = 0
    written: dict[str, tuple[int, int]] = field(default_factory=dict)  # tag to step and point
    histograms: dict[Site, RegionStats] = field(default_factory=lambda: defaultdict(RegionStats))

    def admit(self, scalars: Mapping[str, float], step: int) -> dict[str, float]:
        """A tag's step must rise, or TensorBoard hides its earlier points."""
        admitted = {}
        for tag, value in scalars.items():
            last_step, last_point = self.written.get(tag, (-1, -DETAIL_EVERY_POINTS))
            can_wait = self.points >= FULL_DETAIL_POINTS and client_tags.is_detail(tag)
            if step > last_step and not (
                can_wait and self.points - last_point < DETAIL_EVERY_POINTS
            ):
                admitted[tag] = value
                self.written[tag] = step, self.points
        return admitted

    def thin(self, point: Point) -> Point:
        """Histograms are most of a point's size, so a long run lets them gather."""
        self.points += 1
        if self.points > FULL_DETAIL_POINTS and self.points % DETAIL_EVERY_POINTS:
            for site, stats in point.regions.items():
                for name in TIMES:
                    measure = getattr(stats, name)
                    getattr(self.histograms[site], name).merge(Measure(buckets=measure.buckets))
                    measure.buckets = {}
            return point
        return self.with_histograms(point)

    def with_histograms(self, point: Point) -> Point:
        regions, self.histograms = self.histograms, defaultdict(RegionStats)
        for site, stats in point.regions.items():
            regions[site].merge(stats)
        return dataclasses.replace(point, regions=regions)


class Journal:
    def __init__(self, logdir: Path, settings: Settings) -> None:
        # These take a tenth of a second to import, which a timer that does not log is spared.
        from gpumond.client.identity import Identity
        from gpumond.logs import jobs
        from gpumond.logs.spool import Spool

        self.identity = Identity(settings)
        self._job_run = jobs.job_run
        self._directory = logdir / jobs.job_directory(self.identity.job)
        self._announced = self.identity.worker is not None
        self._pens: dict[Gpu | None, _Pen] = {}
        self._part = 0
        self.spool = Spool(
            logdir,
            capacity=HELD_POINTS,
            say=say,
            describe=client_tags.describe,
            place=jobs.Claims(logdir, say).place,
        )

    def write(
        self, gpu: Gpu | None, step: int, scalars: Mapping[str, float], point: Point | None
    ) -> None:
        if point is None and not scalars:
            return
        pen = self._pen(gpu)
        pen.step = step
        admitted = pen.admit(scalars, step)
        self._put(gpu, pen, admitted, *([pen.thin(point)] if point else []))

    def note(self, gpu: Gpu | None, failure: OutOfMemory) -> None:
        self._put(gpu, self._pen(gpu), {}, failure)

    def next_part(self, ending: Ending) -> None:
        """End the runs so far. What is written next goes to new directories."""
        for gpu in list(self._pens):
            self._end(gpu, ending)

    def _end(self, gpu: Gpu | None, ending: Ending) -> None:
        pen, now = self._pens.pop(gpu), time.time()
        rest = [pen.with_histograms(Point(now, now, {}))] if pen.histograms else []
        self._put(gpu, pen, {}, *rest, ending)

    def _pen(self, gpu: Gpu | None) -> _Pen:
        identity = self.identity
        if gpu in self._pens and self._pens[gpu].rank != identity.rank:
            self._end(gpu, Ending())
        if gpu not in self._pens:
            self._part += not self._pens
            launch = Launch(
                launch=identity.launch,
                part=self._part,
                process_began=identity.process_began,
                program=identity.program,
                worker=identity.worker,
                torch=getattr(loaded_torch(), "__version__", None),
                gpu_memory_mib=gpu.memory_mib if gpu else None,
                cpus=identity.cpus,
                ram_mib=identity.ram_mib,
            )
            record = job_records.encode(launch, time.time())
            self._pens[gpu] = _Pen(identity.rank, identity.world_size, [record])
        return self._pens[gpu]

    def _put(
        self,
        gpu: Gpu | None,
        pen: _Pen,
        scalars: Mapping[str, float],
        *values: job_records.JobValue,
    ) -> None:
        if not self._announced:
            self._announced = True
            say(f"Logging to {self._directory}")
        header = Header(
            role="job",
            host=host_name(),
            gpu_index=gpu.number if gpu else None,
            gpu_uuid=gpu.uuid if gpu else None,
            gpu_name=gpu.name if gpu else None,
            job=self.identity.job,
            rank=pen.rank,
            world_size=pen.world_size,
            pid=os.getpid(),
        )
        run = self._job_run(header, gpu.index if gpu else None, self._part, self.identity.worker)
        now = time.time()
        notes = [job_records.encode(value, now) for value in values]
        self.spool.put(run, Entry(pen.step, now, scalars, notes, standing=pen.launch))
