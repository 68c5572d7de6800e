"""What a timer takes from the machine, and its limits. Tests give it a system of their own."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from gpumond.client.cuda.api import CudaApi, find_cuda
from gpumond.client.process.facts import ProcessFacts, Rss, read_facts, read_rss


@dataclass(slots=True)
class System:
    clock: Callable[[], float] = time.perf_counter
    unix_time: Callable[[], float] = lambda: time.time()
    find_cuda: Callable[[], CudaApi | None] = find_cuda
    read_rss: Callable[[], Rss] = read_rss
    read_facts: Callable[[], ProcessFacts] = read_facts
    gc_callbacks: list[Callable[..., object]] = field(default_factory=lambda: gc.callbacks)

    runs_probes: bool = True  # which go by the real clock

    poll_s: float = 0.3
    watch_s: float | None = None  # between the watchdog's looks; by default it goes by `hang_after`
    request_poll_s: float = 1.0  # between two looks for what `gpumond capture` leaves
    wake_at: int = 512  # waiting regions; 700 new objects would set off a garbage collection
    max_queued: int = 32_768  # marks that our thread has not taken
    max_pending: int = 16_384  # marks that it has taken, and that wait for the GPU
    max_memory_gap: int = 256  # mean occurrences of a region from one memory reading to the next
    full_detail_points: int = 300
    held_points: int = 600  # for each run, while the disk is full, slow or gone

    capture_deadline_s: float = 10.0  # before a close begins, for the analysis of a capture
    # From the start of a close: until when it waits for the GPU, our thread, and the disk.
    gpu_deadline_s: float = 3.0
    thread_deadline_s: float = 3.7
    disk_deadline_s: float = 4.5


SYSTEM = System()
