"""A scriptable NVIDIA driver: a libnvidia-ml.so.1 and an nvidia-smi that show the same cards."""

import ctypes
import json
import os
import shlex
import subprocess
import sys
import time
import uuid
from pathlib import Path

from tests.standins.driver_state import (
    WHOLE_CARD,
    Card,
    Process,
    Rule,
    State,
    c_declarations,
    map_state,
)

HERE = Path(__file__).parent
NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND, NOT_LOADED = 3, 4, 6, 9
GPU_IS_LOST, VERSION_MISMATCH, UNKNOWN = 15, 18, 999

_TYPICAL_CARD = {
    "name": b"NVIDIA Stand-in",
    "duty": 1,
    "period_s": 1,
    "sm": 40,
    "idle_watts": 100,
    "busy_watts": 300,
    "limit_watts": 700,
    "energy_origin_j": 1e6,
    "total_mib": 80_000,
    "reserved_mib": 600,
    "celsius": 61,
    "memory_celsius": 66,
    "fan": 35,
    "sm_mhz": 1980,
    "memory_mhz": 2619,
    "encoder": 7,
    "decoder": 9,
    "pcie_generation": 5,
    "pcie_lanes": 16,
    "pcie_replays": 2,
    "pcie_mib_per_s": 100,
    "nvlink_mib_per_s": 1000,
    "ecc_corrected": 3,
    "has_gpm": 1,
}


def uuid_of(index):
    return f"GPU-{index:02x}abcdef-1111-2222-3333-444444444444"


def mig_uuid_of(gpu, gpu_instance, profile, compute_instance=0):
    place = f"{uuid_of(gpu)}/{gpu_instance}/{compute_instance}/{profile}"
    return f"MIG-{uuid.uuid5(uuid.NAMESPACE_OID, place)}"


def build_library(directory, *, old=False):
    """Compile the libraries into `directory`, and return that."""
    (directory / "state.h").write_text(c_declarations())
    command = ["cc", "-shared", "-fPIC", "-O1", "-w", f"-I{directory}", *["-DOLD_DRIVER"] * old]
    for source, library in (("nvml.c", "libnvidia-ml.so.1"), ("machine.c", "machine.so")):
        output = directory / library
        subprocess.run([*command, HERE / source, "-lm", "-ldl", "-o", output], check=True)
    return directory


class Driver:
    """GPU n starts at 50 + n % utilization, with 1000 + n MiB in use."""

    def __init__(self, directory, library, gpus=2):
        self._directory = directory
        directory.mkdir(exist_ok=True)
        (directory / "state").write_bytes(bytes(ctypes.sizeof(State)))
        self.state = map_state(directory / "state")
        self.state.origin_s = time.time() - 100
        self.cards = self.state.cards
        self.set_gpu_count(gpus)
        self.script_smi()
        command = shlex.join([sys.executable, "-S", str(HERE / "nvidia_smi.py")])
        (directory / "nvidia-smi").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (directory / "nvidia-smi").chmod(0o755)
        self.faulty_machine = {"LD_PRELOAD": str(library / "machine.so")}
        """With this in its environment, a process meets `break_disk` and the clock offsets."""
        self.environment = {
            "STANDIN_DRIVER": str(directory / "state"),
            "LD_LIBRARY_PATH": str(library),
            "PATH": f"{directory}{os.pathsep}{os.environ['PATH']}",
        }

    def set_gpu_count(self, count):
        for index in range(count):
            own = {"utilization": 50 + index % 50, "used_mib": 1000 + index}
            self.set(index, **_TYPICAL_CARD, **own, uuid=uuid_of(index).encode())
        self.state.gpu_count = count

    def set(self, gpu, **values):
        for name, value in values.items():
            getattr(self._device(gpu), name)  # a misspelt name must fail
            setattr(self._device(gpu), name, value)

    def set_instances(self, gpu, profiles):
        """Puts the card in MIG mode with these instances alone, and gives their UUIDs.

        `profiles` is by GPU instance ID, or by that and the compute instance ID. An instance starts
        at 10 + ID % utilization with 100 + ID MiB in use, and may take an old one's handle.
        """
        card, wanted = self.cards[gpu], {}
        for ids, profile in profiles.items():
            first, second = ids if isinstance(ids, tuple) else (ids, 0)
            wanted[mig_uuid_of(int(card.uuid[4:6], 16), first, profile, second)] = (
                first,
                second,
                profile,
            )
        present = set()
        for instance in self.state.instances:
            if instance.card_uuid == card.uuid and instance.uuid.decode() not in wanted:
                instance.card_uuid = b""
            elif instance.card_uuid:
                present.add(instance.uuid.decode())
        card.mig = 1
        for name in (name for name in wanted if name not in present):
            self._add_instance(card, name, *wanted[name])
        return list(wanted)

    def _add_instance(self, card, name, gpu_instance, compute_instance, profile):
        slot = next(i for i, old in enumerate(self.state.instances) if not old.card_uuid)
        self.state.instances[slot] = Card(
            uuid=name.encode(),
            name=card.name + f" MIG {profile}".encode(),
            gpu_instance=gpu_instance,
            compute_instance=compute_instance,
            duty=1,
            period_s=1,
            utilization=10 + gpu_instance,
            sm=8,
            used_mib=100 + gpu_instance,
            total_mib=1000 * int(profile.rpartition(".")[2].partition("gb")[0]),
        )
        self.state.instances[slot].card_uuid = card.uuid  # last, so that nobody sees half of it

    def _device(self, gpu):
        """A card by its index, or an instance by its UUID."""
        if isinstance(gpu, int):
            return self.cards[gpu]
        return next(i for i in self.state.instances if i.card_uuid and i.uuid.decode() == gpu)

    def set_processes(self, gpu, *processes):
        """Each is (pid, memory_mib, utilization), perhaps with DRAWS or MPS_CLIENT added."""
        for slot, process in enumerate(processes):
            self._device(gpu).processes[slot] = Process(*process)
        self._device(gpu).process_count = len(processes)

    def raise_xid(self, gpu, code, gpu_instance=WHOLE_CARD):
        card = self.cards[gpu]
        card.xids[int(card.xid_count) % len(card.xids)] = code
        card.xid_instances[int(card.xid_count) % len(card.xids)] = gpu_instance
        card.xid_count += 1

    def fail(self, fault, call="*", gpu=-1):
        slot = next(i for i, rule in enumerate(self.state.rules) if not rule.fault)
        self.state.rules[slot] = Rule(call.encode(), gpu, 0)
        self.state.rules[slot].fault = fault  # last, so that nobody sees half a rule

    def heal(self):
        for rule in self.state.rules:
            rule.fault = 0
        self.state.disk_fault = 0
        self.script_smi()

    def break_disk(self, directory, fault):
        """Writes below `directory` fail with the errno `fault`, or STALL."""
        self.state.disk = os.fsencode(directory)
        self.state.disk_fault = fault

    def swap_cards(self, first, second):
        cards = self.cards
        cards[first], cards[second] = (
            Card.from_buffer_copy(cards[second]),
            Card.from_buffer_copy(cards[first]),
        )

    def reload(self):
        """Ends every open session, as unloading the kernel module does."""
        self.state.generation += 1

    def remove(self):
        self.fail(NOT_LOADED)
        self.script_smi(exit=[9, "NVIDIA-SMI has failed because it couldn't reach the driver."])

    def script_smi(self, **rules):
        draft = self._directory / "smi.new"
        draft.write_text(json.dumps(rules))
        draft.replace(self._directory / "smi.json")

    def smi_calls(self):
        path = self._directory / "smi.calls"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
