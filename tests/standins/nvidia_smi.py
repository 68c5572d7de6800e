"""A stand-in nvidia-smi. It answers from the stand-in driver's cards, and obeys `smi.json`:

unknown     fields that it does not know
cells       field to the text that replaces its cell
delay_s     a wait before each answer
start_s     a wait before a loop begins
exit        [status, text]: print that and exit
code        the exit status after a normal answer
noise       lines to print among the rows
lost        GPUs that it cannot reach; with `lost_fails_all`, they fail any call that includes them
hung        GPUs that hang any call that includes them
mode        "hang" (a loop for good, a single call until the mode changes), "rubbish" (lines
            without end), "one line" (without end) or "cut" (mid-row)
newline     how lines end
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path

from driver_state import DRAWS, map_state

STATE_PATH = Path(os.environ["STANDIN_DRIVER"])
STATE = map_state(STATE_PATH)


def script():
    return json.loads(STATE_PATH.with_name("smi.json").read_text())


def emit(text):
    try:
        os.write(1, text.encode(errors="surrogateescape"))
    except BrokenPipeError:
        time.sleep(0.05)  # the real one carries on too


def working(card, window_s):
    def worked_s(t):
        periods, rest = divmod(t, card.period_s)
        return periods * card.duty * card.period_s + min(rest, card.duty * card.period_s)

    t = time.time() - STATE.origin_s
    return (worked_s(t) - worked_s(t - window_s)) / window_s


def cells(index):
    card = STATE.cards[index]
    utilization = round(card.utilization * working(card, 0.2))
    swing = card.busy_watts - card.idle_watts
    numbers = {
        "index": index,
        "count": STATE.gpu_count,
        "utilization.gpu": utilization,
        "utilization.memory": utilization // 2,
        "utilization.encoder": card.encoder,
        "utilization.decoder": card.decoder,
        "memory.total": card.total_mib or None,
        "memory.reserved": card.reserved_mib if card.total_mib else None,
        "memory.used": card.used_mib if card.total_mib else None,
        "power.draw": round(card.idle_watts + swing * working(card, 1.0), 2),
        "power.draw.instant": round(card.idle_watts + swing * working(card, 0.02), 2),
        "enforced.power.limit": card.limit_watts,
        "temperature.gpu": card.celsius,
        "temperature.memory": card.memory_celsius or None,
        "fan.speed": card.fan,
        "clocks.current.sm": card.sm_mhz,
        "clocks.current.memory": card.memory_mhz,
        "pcie.link.gen.current": card.pcie_generation,
        "pcie.link.width.current": card.pcie_lanes,
        "ecc.errors.corrected.volatile.total": card.ecc_corrected,
        "ecc.errors.uncorrected.volatile.total": card.ecc_uncorrected,
        "remapped_rows.correctable": card.remapped_corrected,
        "remapped_rows.uncorrectable": card.remapped_rows,
    }
    texts = {name: "[N/A]" if value is None else f"{value:g}" for name, value in numbers.items()}
    texts["remapped_rows.pending"] = "Yes" if card.remap_pending else "No"
    texts["remapped_rows.failure"] = "Yes" if card.remap_failed else "No"
    if card.mig:
        texts |= {name: "[N/A]" for name in texts if name.startswith(("utilization.", "remapped_"))}
    if card.mig and STATE.unprivileged:
        texts |= {
            name: "[Insufficient Permissions]" for name in texts if name.startswith("memory.")
        }
    return texts | {
        "uuid": card.uuid.decode(),
        "name": card.name.decode(errors="surrogateescape"),
        "pci.bus_id": f"00000000:{index + 1:02X}:00.0",
        "driver_version": "580.178.04",
        "mig.mode.current": "Enabled" if card.mig else "Disabled",
        "clocks_throttle_reasons.active": f"0x{int(card.reasons):016X}",
    }


def instances(card):
    return [each for each in STATE.instances if card.mig and each.card_uuid == card.uuid]


def computing(device):
    return [p for p in device.processes[: int(device.process_count)] if p.kind != DRAWS]


def listing(index):
    """The card's lines of `-L`."""
    card = STATE.cards[index]
    yield f"GPU {index}: {card.name.decode()} (UUID: {card.uuid.decode()})"
    for number, instance in enumerate(instances(card)):
        profile = instance.name.decode().partition(" MIG ")[2]
        yield f"  MIG {profile:<11} Device {number:2}: (UUID: {instance.uuid.decode()})"


def details(index):
    """The card's lines of `-q`, as far as they bear on MIG."""
    card = STATE.cards[index]
    yield f"GPU 00000000:{index + 1:02X}:00.0"
    for number, instance in enumerate(instances(card)):
        yield "    MIG Device"
        yield f"        Index                : {number}"
        yield f"        GPU Instance ID      : {instance.gpu_instance:g}"
        yield f"        Compute Instance ID  : {instance.compute_instance:g}"
        yield "        Shared FB Memory Usage"
        yield f"            Total            : {instance.total_mib:g} MiB"
        yield f"            Reserved         : {instance.reserved_mib:g} MiB"
        yield f"            Used             : {instance.used_mib:g} MiB"
        yield "        Shared BAR1 Memory"
        yield "            Total            : 6184 MiB"
        yield "            Used             : 0 MiB"
    yield f"    GPU UUID                 : {card.uuid.decode()}"
    processes = [(each, process) for each in instances(card) for process in computing(each)]
    yield "    Processes" if processes else "    Processes                : None"
    for instance, process in processes:
        yield f"        GPU instance ID      : {instance.gpu_instance:g}"
        yield f"        Compute instance ID  : {instance.compute_instance:g}"
        yield f"        Process ID           : {process.pid:.0f}"
        yield "            Type             : C"
        yield f"            Used GPU Memory  : {process.memory_mib:g} MiB"


def lines_of(index, query, fields, rules):
    if query in REPORTS:
        return REPORTS[query](index)
    return [", ".join(row[field] for field in fields) for row in rows(index, query, rules)]


REPORTS = {"-L": listing, "-q": details}


def rows(index, query, rules):
    if query == "--query-gpu":
        return [cells(index) | rules.get("cells", {})]
    card = STATE.cards[index]
    return [
        {
            "gpu_uuid": card.uuid.decode(),
            "pid": f"{process.pid:.0f}",
            "used_gpu_memory": f"{process.memory_mib:g}" if process.memory_mib >= 0 else "[N/A]",
        }
        for device in (card, *instances(card))
        for process in computing(device)
    ]


def leave(code, text):
    emit(text + "\n")
    sys.exit(code)


def answer(query, fields, wanted):
    time.sleep(script().get("delay_s", 0))
    rules = script()
    mode = rules.get("mode")
    while mode == "hang" and ("-lms" in sys.argv or script().get("mode") == "hang"):
        time.sleep(0.1)
    while mode in ("rubbish", "one line"):
        emit("x" * 997 + "\n" * (mode == "rubbish"))
    if "exit" in rules:
        leave(*rules["exit"])
    for field in fields:
        if field in rules.get("unknown", ()) or (query == "--query-gpu" and field not in cells(0)):
            leave(2, f'Field "{field}" is not a valid field to query.\n')
    every = range(int(STATE.gpu_count))
    chosen = [i for i in every if not wanted or {str(i), cells(i)["uuid"]} & set(wanted)]
    if not chosen:
        leave(6, "No devices were found")
    while set(chosen) & set(rules.get("hung", ())):
        time.sleep(1)
    lines = list(rules.get("noise", ()))
    for index in chosen:
        if index not in rules.get("lost", ()):
            lines += lines_of(index, query, fields, rules)
            continue
        lines.append(f"Unable to determine the device handle for GPU{index}: Unknown Error")
        if rules.get("lost_fails_all"):
            leave(15, lines[-1])
    text = "".join(line + rules.get("newline", "\n") for line in lines)
    emit(text[:-3] if mode == "cut" else text)
    if mode == "cut":
        os.abort()


def main(arguments):
    with STATE_PATH.with_name("smi.calls").open("a") as calls:
        calls.write(json.dumps(arguments) + "\n")
    options = dict(itertools.pairwise(arguments))
    query, _, names = arguments[0].partition("=")
    fields = names.split(",") if names else []
    assert (arguments[-1] == "--format=csv,noheader,nounits") == (query not in REPORTS)
    if "-lms" in options:
        time.sleep(script().get("start_s", 0))
    while True:
        answer(query, fields, options["-i"].split(",") if "-i" in options else [])
        if "-lms" not in options:
            sys.exit(script().get("code", 0))
        time.sleep(int(options["-lms"]) / 1000)


if __name__ == "__main__":
    main(sys.argv[1:])
