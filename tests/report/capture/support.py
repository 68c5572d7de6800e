"""Traces for the tests: made up event by event, or recorded on an H200 by scripts/kernel_cases.

The recorded ones have lost libraries' frames, and the events and arguments that nothing reads.
"""

import functools
import itertools
import json
from pathlib import Path

from gpumond.report.analyse.capture.summary import summarize_trace
from gpumond.report.build import Request, build_report

RECORDED = Path(__file__).parent / "h200"
MAIN, AUTOGRAD = 1, 2
GEMM = "nvjet_sm90_tst_192x192_64x4_2x1_v_bz_coopB_TNN"
SGEMM = "ampere_sgemm_128x64_tn"
ALIGN1 = "void cutlass::Kernel2<cutlass_75_tensorop_bf16_s1688gemm_bf16_128x128_tn_align1>(Params)"
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def report_on(*paths):
    return build_report(Request(paths))[0]


@functools.cache
def recorded(case):
    return report_on(RECORDED / f"{case}.json.gz")


class MadeTrace:
    """Times are in µs."""

    def __init__(self, card="NVIDIA H200", generation=9, rank=0):
        self.events = []
        self.header = {
            "schemaVersion": 1,
            "deviceProperties": [{"id": 0, "name": card, "computeMajor": generation}],
            "distributedInfo": {"rank": rank},
        }
        self._correlations = itertools.count(1)

    def add(self, category, name, start, length, thread=MAIN, **args):
        event = {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": thread}
        self.events.append(event | {"ts": start, "dur": length, "args": args})
        return self

    def frame(self, name, start, length, thread=MAIN):
        return self.add("python_function", name, start, length, thread)

    def step(self, start, length):
        return self.add("user_annotation", f"ProfilerStep#{start}", start, length)

    def operator(self, name, start, length, thread=MAIN, shapes=(), dtype="c10::BFloat16", **args):
        if shapes:
            args |= {"Input Dims": shapes, "Input type": [dtype] * len(shapes)}
        return self.add("cpu_op", name, start, length, thread, **args)

    def kernel(self, name, launched, start, length, thread=MAIN, stream=7):
        number = next(self._correlations)
        self.add("cuda_runtime", "cudaLaunchKernel", launched, 1, thread, correlation=number)
        return self.add(
            "kernel", name, start, length, 0, correlation=number, stream=stream, device=0
        )

    def work(self, operator, kernel, start, length, **details):
        """An operator at `start`, whose kernel starts 5 µs later."""
        self.operator(operator, start, 4, **details)
        return self.kernel(kernel, start + 1, start + 5, length, details.get("thread", MAIN))

    def text(self):
        return json.dumps(self.header | {"traceEvents": self.events}, indent=1)

    def write(self, name="trace.json"):
        Path(name).write_text(self.text())
        return Path(name)

    def capture(self):
        return summarize_trace(self.write())

    def report(self):
        return report_on(self.write())
