"""Training runs on a clock of their own, logged by the real timer and the real daemon's sink.

The host queues work on the CUDA stand-in and runs ahead, as far as the launch queue lets it.
"""

import contextlib
import math
import random
from collections import defaultdict

import pytest

from gpumond.client.process.facts import ProcessFacts, Rss
from gpumond.client.record import marks
from gpumond.logs import layout
from gpumond.logs.spool import Spool
from gpumond.model.locations import Location
from gpumond.model.metrics.catalogue import describe
from gpumond.model.probes import Stack
from gpumond.model.samples import Gpu, Owner, Process, Sample
from gpumond.sinks.tensorboard import TensorBoardSink
from tests.client.support import timer_on
from tests.standins import cuda as standin

EPOCH = 1_750_000_000.0
STARTUP_S = 3.0
MIB = 2**20

_CHUNKS = 8
_QUEUE_S = 0.06
_SAMPLE_MS = 10.0


class Rank:
    """One process. `work` and `wait` move its clock, which starts at 0."""

    def __init__(self, logdir, *, on_gpu, rank, gpu, host, began, job, **options):
        self.now = 0.0
        self.jump_s = 0.0  # of its wall clock
        self.rss_mib, self.shared_mib = 2000.0, 500.0
        self.busy = defaultdict(lambda: [0.0, 0.0])  # by second: kernels, and their share of SMs
        self.random = random.Random(rank)
        self.pid = options.pop("pid", 1000 + rank)
        self._polled_at = self._sample_at = 0.0
        self._stack, self._sampling = None, random.Random(rank)

        def clock():
            return self.now

        self.cuda = standin.Cuda(devices=64, in_use=[gpu] if on_gpu else [], clock=clock)
        self.cuda.thread.device = gpu
        self._stream = self.cuda.current_stream() if on_gpu else None
        self._gc_callbacks = []  # real collections are not on our clock
        new_timer = timer_on(
            clock=clock,
            unix_time=lambda: began + self.now + self.jump_s,
            find_cuda=self.cuda.finder(),
            read_rss=lambda: Rss(self.rss_mib * MIB, self.shared_mib * MIB),
            read_facts=lambda: ProcessFacts(host, self.pid, began, cpus=2, ram_mib=64 << 10),
            gc_callbacks=self._gc_callbacks,
            poll_s=3600,  # the consumer runs only while the clock stands still
            watch_s=3600,
            wake_at=math.inf,
        )
        self.timer = new_timer(logdir=logdir, run=job, rank=rank, **options)
        self.wait(STARTUP_S * 1e3)

    def wait(self, ms):
        """The host does something that gives the GPU no work."""
        self._sample_until(self.now + ms / 1e3)
        session = self.timer.session
        if session.thread and self.now - self._polled_at > 0.3:
            self._polled_at = self.now
            session.thread.run_pass(60)
            if (spool := session.points.writer.spool).held > 100:
                spool.flush(60)

    def _sample_until(self, until):
        """As the sampler would, while the test says where the host stands."""
        recorder = self.timer.session.recorder
        while self._sample_at < until:
            self.now = max(self.now, self._sample_at)
            self._sample_at = self.now + self._sampling.uniform(0.7, 1.3) * _SAMPLE_MS / 1e3
            if self._stack is None:
                continue
            region = recorder.innermost()
            is_empty = not self.lag_s if self._stream else None
            path, phase = (region.node.site.path, region.node.site.phase) if region else ("", None)
            stack = self._stack._replace(region=path, is_queue_empty=is_empty)
            self.tell(marks.Sample(self.now, _SAMPLE_MS, stack, phase is None))
        self.now = until

    def tell(self, found):
        """What a probe has found."""
        self.timer.session.recorder.queue.marks.append(found)

    @contextlib.contextmanager
    def at(self, *lines, activity="other", file="train.py", **beneath):
        """The host stands at these lines, innermost first, and is sampled."""
        own = tuple(Location(file, line, "train") for line in lines)
        before, self._stack = self._stack, Stack("outside", "", activity, None, own, **beneath)
        yield
        self._stack = before

    def sampled_step(self, gpu_ms=54.0, host_ms=22.0, after_forward=lambda: None):
        """Forward is at line 10, backward at 11, and the optimizer at 12."""
        parts = [("forward", 0.34, "torch.nn.functional.linear")]
        parts += [("backward", 0.62, "torch.autograd.graph._engine_run_backward")]
        parts += [("optimizer", 0.04, "torch.optim.adam._fused_adam")]
        for line, (name, share, innermost) in enumerate(parts, 10):
            with (
                self.timer(name),
                self.at(line, activity=name, library=innermost, innermost=innermost),
            ):
                self.work(share * host_ms, share * gpu_ms)
            if name == "forward":
                after_forward()

    def work(self, host_ms, gpu_ms=0.0, sm=0.9):
        """Launching takes `host_ms`, and the kernels `gpu_ms`; both vary by 2%."""
        noise = self.random.gauss(1, 0.02)
        for _ in range(_CHUNKS):
            self.wait(host_ms * noise / _CHUNKS / 2)
            if self._stream and gpu_ms:
                self.wait(max(self.lag_s - _QUEUE_S, 0) * 1e3)
                self.cuda.launch(gpu_ms * noise / _CHUNKS)
                self._note_busy(self._stream.busy_until, gpu_ms * noise / _CHUNKS / 1e3, sm)
            self.wait(host_ms * noise / _CHUNKS / 2)

    @property
    def lag_s(self):
        return max(self._stream.busy_until - self.now, 0) if self._stream else 0

    def item(self):
        self.wait(self.lag_s * 1e3 + 0.02)

    def fall_silent(self):
        """As after a kill or in a deadlock: what is on disk stays, and no ending follows."""
        self.item()
        self.timer.flush()
        self.timer.session.points.writer.spool.close(60)

    def collect_garbage(self, ms):
        (callback,) = self._gc_callbacks
        callback("start", {})
        self.now += ms / 1e3
        callback("stop", {})

    def loader(self, count, wait_ms=0.05):
        for number in range(count):
            self.wait(wait_ms(number) if callable(wait_ms) else wait_ms)
            yield number

    def cnn_step(self, gpu_ms=54.0, forward_ms=0.0, backward_ms=0.0, samples=256):
        """As ResNet-50 is on an H200: 25 ms of launches, and at batch 256 54 ms of kernels."""
        with self.timer("forward"):
            self.work(8 + forward_ms, 0.34 * gpu_ms)
        with self.timer("backward"):
            self.work(14, 0.64 * gpu_ms)
            self.collective(backward_ms)
        with self.timer("optimizer"):
            self.work(3, 0.02 * gpu_ms)
        self.timer.count(samples=samples)

    def collective(self, wait_ms):
        """NCCL waits for the other ranks in a kernel, and gloo on the host."""
        self.work(0, wait_ms, sm=0.05) if self._stream else self.wait(wait_ms)

    def _note_busy(self, until, length_s, sm):
        since = until - length_s
        for second in range(int(since), int(until) + 1):
            overlap = min(until, second + 1) - max(since, second)
            self.busy[second][0] += overlap
            self.busy[second][1] += overlap * sm


@contextlib.contextmanager
def running(
    logdir, *, on_gpu=True, rank=0, gpu=None, host="node", began=EPOCH, job="job", **options
):
    place = {"rank": rank, "gpu": rank if gpu is None else gpu, "host": host, "began": began}
    process = Rank(logdir, on_gpu=on_gpu, job=job, **place, **options)
    try:
        yield process
    finally:
        process.item()
        process.timer.close()


def own_process(rank, **fields):
    owner = Owner("ada", "python")
    return Process(rank.pid, **{"memory_mib": 9000, "utilization": 50, "owner": owner, **fields})


def watch(logdir, rank, change=lambda second: {}, **options):
    """Log what a daemon would have seen of a rank's GPU. `change` gives other values."""

    def sample(second):
        busy, sm = (100 * share for share in rank.busy[second])
        values = {"utilization": min(busy, 100), "utilization/sm": sm, "power/watts": 100 + 5 * sm}
        return values | {"processes": [own_process(rank)]} | change(second)

    log_gpu(logdir, math.ceil(rank.now), sample, gpu=rank.cuda.current_device(), **options)


def log_gpu(logdir, count, sample, *, gpu=0, host="node", began=EPOCH, interval_s=1.0, **names):
    """`sample(n)` gives values, and may give `processes`, `exited` and `incidents` among them."""
    usual = {
        "health/up": 1, "utilization": 0, "memory_used": 10_000, "memory_used/peak": 10_000,
        "memory/total_mib": 81_920, "power/watts": 100, "clocks/sm_mhz": 1980,
        "temperature/celsius": 60, "throttled/power_percent": 0, "throttled/thermal_percent": 0,
    }  # fmt: skip
    card = Gpu(gpu, names.get("uuid", standin.uuid_of(gpu)), "Stand-in")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(layout, "host_name", lambda: host)
        options = {"rotation": names.get("rotation"), "describe": describe}
        sink = TensorBoardSink(Spool(logdir, capacity=count + 1, say=print, **options), interval_s)
        for step in range(count):
            values = usual | sample(step)
            notes = {name: values.pop(name, None) for name in ("processes", "exited", "incidents")}
            notes = {name: tuple(note) for name, note in notes.items() if note is not None}
            values = {tag: value for tag, value in values.items() if value is not None}
            wall_time = began + (step + 1) * interval_s
            sink.write(Sample(card, step, wall_time, interval_s, "nvml", values, **notes))
        sink.close(60)
