"""The faults of the soak. Each lasts until the driver is healed."""

import errno
import itertools
import random
from collections.abc import Callable
from pathlib import Path

from tests.standins.driver import GPU_IS_LOST, UNKNOWN, VERSION_MISMATCH, Driver, uuid_of
from tests.standins.driver_state import CRASH, HANG, STALL

MIG_CARDS = (6, 7)
LAYOUTS = ({2: "3g.40gb", 3: "2g.20gb", 9: "1g.10gb"}, {2: "3g.40gb", 3: "2g.20gb", 10: "1g.20gb"})


def faults(driver: Driver, logdir: Path, chance: random.Random) -> dict[str, Callable[[], object]]:
    def any_gpu() -> int:
        return chance.randrange(int(driver.state.gpu_count))

    def both(nvml_fault: int, smi_mode: str) -> None:
        driver.script_smi(mode=smi_mode)
        driver.fail(nvml_fault)

    def reload_in_another_order() -> None:
        driver.remove()
        driver.reload()
        driver.swap_cards(any_gpu(), any_gpu())

    def take_the_logs_away() -> None:
        """To the daemon this is a deletion, but it leaves the samples there to be counted."""
        if logdir.exists():
            logdir.rename(logdir.with_name(f"taken{len(list(logdir.parent.iterdir())):05}"))

    def shift_clock(field: str, by_s: int) -> None:
        setattr(driver.state, field, getattr(driver.state, field) + by_s)
        driver.state.origin_s += by_s

    def churn() -> None:
        for _ in range(20):
            driver.raise_xid(any_gpu(), chance.choice([13, 31, 79]))
        pids = chance.sample(range(4_000_000, 4_100_000), chance.randrange(13))
        driver.set_processes(any_gpu(), *((pid, 500, 5) for pid in pids))

    layouts = itertools.cycle(reversed(LAYOUTS))

    def change_layout() -> None:
        uuids = [card.uuid.decode() for card in driver.cards]
        driver.set_instances(uuids.index(uuid_of(MIG_CARDS[0])), next(layouts))

    return {
        "one GPU stalls": lambda: driver.fail(STALL, gpu=any_gpu()),
        "one GPU hangs": lambda: driver.fail(HANG, gpu=any_gpu()),
        "one GPU falls off the bus": lambda: driver.fail(GPU_IS_LOST, gpu=any_gpu()),
        "one read fails": lambda: driver.fail(UNKNOWN, "nvmlDeviceGetSamples", any_gpu()),
        "the whole driver stalls": lambda: both(STALL, "hang"),
        "NVML crashes": lambda: driver.fail(CRASH),
        "the driver is upgraded": lambda: driver.fail(VERSION_MISMATCH),
        "the driver is reloaded": reload_in_another_order,
        "nvidia-smi prints rubbish": lambda: both(CRASH, "rubbish"),
        "nvidia-smi dies": lambda: both(CRASH, "cut"),
        "the disk is full": lambda: driver.break_disk(logdir, errno.ENOSPC),
        "the disk is read-only": lambda: driver.break_disk(logdir, errno.EROFS),
        "the disk stalls": lambda: driver.break_disk(logdir, STALL),
        "the log directory goes": take_the_logs_away,
        "the clock jumps ahead": lambda: shift_clock("clock_offset_s", 3600),
        "the machine sleeps": lambda: shift_clock("slept_s", 3600),
        "Xids, and processes come and go": churn,
        "the MIG layout changes": change_layout,
    }
