"""The monitors that people write for themselves: `peers.py KIND LOGDIR`. Both log every 5 s."""

import itertools
import subprocess
import sys
import time

from torch.utils.tensorboard import SummaryWriter

INTERVAL_S = 5.0


def nvitop_collector(writer: SummaryWriter) -> None:
    """nvitop's collector polls each second, and gives the mean, minimum and maximum."""
    from nvitop import Device, ResourceMetricCollector

    collector = ResourceMetricCollector(devices=Device.all(), root_pids={1}, interval=1.0)
    with collector(tag="run"):
        for step in itertools.count():
            time.sleep(INTERVAL_S)
            for tag, value in collector.collect().items():
                ours = tag.endswith("gpu:0/gpu_utilization (%)/mean")
                writer.add_scalar("utilization" if ours else tag, value, step)
            collector.clear()
            writer.flush()


def smi_polling(writer: SummaryWriter) -> None:
    tags = {"utilization.gpu": "utilization", "memory.used": "memory", "power.draw": "power/watts"}
    command = ["nvidia-smi", "-i", "0", f"--query-gpu={','.join(tags)}"]
    for step in itertools.count():
        row = subprocess.check_output([*command, "--format=csv,noheader,nounits"], text=True)
        for tag, cell in zip(tags.values(), row.split(","), strict=True):
            writer.add_scalar(tag, float(cell), step)
        writer.flush()
        time.sleep(INTERVAL_S)


if __name__ == "__main__":
    {"nvitop": nvitop_collector, "smi": smi_polling}[sys.argv[1]](SummaryWriter(sys.argv[2]))
