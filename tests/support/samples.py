"""Samples made by hand, for what takes them."""

from gpumond.model.samples import Gpu, Sample

GPU = Gpu(0, "GPU-0", "NVIDIA Stand-in", "00000000:01:00.0", "580.178.04")


def sample(values=(), *, step=0, span_s=5.0, gpu=GPU, **fields):
    values = {"health/up": 1.0, **dict(values)}
    return Sample(gpu, step, 1e9 + step, span_s, "nvml", values, **fields)


def silence(**fields):
    return sample({"health/up": 0.0}, unavailable={"GPU": "it has fallen off the bus"}, **fields)
