"""The contents of TensorBoard's Custom Scalars and Text tabs."""

from gpumond.logs.entries import Layout, Text
from gpumond.logs.layout import host_name
from gpumond.model.printing.text import markdown_literal
from gpumond.model.samples import SOURCE_TITLES, Gpu, Process, Sample, tags_by_method

OVERVIEW = Layout(
    {
        "All GPUs": {
            "Utilization (%)": ["utilization"],
            "SM activity (%)": ["utilization/sm"],
            "Peak memory (MiB)": ["memory_used/peak"],
            "Power (W)": ["power/watts"],
            "Temperature (°C)": ["temperature/celsius"],
            "SM clock (MHz)": ["clocks/sm_mhz"],
        },
        "Training steps": {
            "Step and data wait, on the host (ms)": ["host_ms/step", "host_ms/data"],
            "Step, on the GPU (ms)": ["gpu_ms/step"],
        },
        "Health": {
            "Answering (1 or 0)": ["health/up"],
            "Xid errors": ["health/xid"],
            "Throttled (%)": ["throttled/thermal_percent", "throttled/hardware_percent"],
        },
        "Host": {
            "CPU (%)": ["cpu/percent", "cpu/iowait_percent"],
            "RAM (MiB)": ["ram/used_mib"],
        },
    }
)


def gpu_text(sample: Sample) -> Text:
    assert sample.gpu
    gpu = sample.gpu
    rows = {
        "Host": host_name(),
        "UUID": gpu.uuid,
        "PCI bus": gpu.pci_bus_id,
        "Driver": gpu.driver,
        "MIG": _mig(gpu),
        "Source": SOURCE_TITLES[sample.source],
        **{f"By {method}": tags for method, tags in tags_by_method(sample.methods).items()},
        "Not available": ", ".join(sample.unavailable),
    }
    lines = [f"| GPU {gpu.label} | {markdown_literal(gpu.name or 'unknown')} |", "| --- | --- |"]
    lines += [f"| {name} | {markdown_literal(text)} |" for name, text in rows.items() if text]
    return Text("gpu", "\n".join(lines))


def _mig(gpu: Gpu) -> str | None:
    if instance := gpu.instance:
        ids = f"GPU instance {instance.gpu_instance}, compute instance {instance.compute_instance}"
        return f"{ids} of {instance.card_uuid}"
    return "on: the figures are for the whole card" if gpu.mig else None


def event_texts(sample: Sample) -> list[Text]:
    """One entry for each tag, since a second at the same step would hide the first."""
    lines = {
        "incidents": [incident.message for incident in sample.incidents],
        "processes": [
            *(f"Started: {_process(process)}" for process in sample.started),
            *(f"Exited: {_process(process)}" for process in sample.exited),
        ],
    }
    texts = {tag: "\n\n".join(map(markdown_literal, some)) for tag, some in lines.items() if some}
    return [Text(tag, markdown) for tag, markdown in texts.items()]


def _process(process: Process) -> str:
    slot = "" if process.slot is None else f", charted as slot_{process.slot}"
    return f"{process.owner}, PID {process.pid}{slot}"
