"""The stand-in driver's state: one file that the tests, the library and nvidia-smi all map.

A change made by a test is seen by the very next call, in whichever process.
"""

import ctypes
import mmap

MAX_GPUS = 128
MAX_INSTANCES = 64
DRAWS, MPS_CLIENT = 1, 2
"""Kinds of process besides the one that computes for itself."""
WHOLE_CARD = -1
STALL, HANG, CRASH = -1, -2, -3
"""Faults besides NVML's error codes. A stall ends with its rule; a hang never does."""


def _doubles(names):
    return [(name, ctypes.c_double) for name in names.split()]


class Process(ctypes.Structure):
    _fields_ = _doubles("pid memory_mib utilization kind")


class Card(ctypes.Structure):
    """It works at `utilization` for the share `duty` of every `period_s`, and idles otherwise.

    One with a `card_uuid` is a MIG instance of that card.
    """

    _fields_ = [
        ("uuid", ctypes.c_char * 96),
        ("name", ctypes.c_char * 96),
        ("card_uuid", ctypes.c_char * 96),
        *_doubles(
            "utilization duty period_s sm idle_watts busy_watts limit_watts energy_origin_j "
            "total_mib reserved_mib used_mib celsius memory_celsius fan sm_mhz memory_mhz "
            "encoder decoder reasons pcie_generation pcie_lanes pcie_replays pcie_mib_per_s "
            "nvlink_mib_per_s ecc_corrected ecc_uncorrected remapped_rows remap_pending "
            "remap_failed has_gpm mig process_count xid_count remapped_corrected "
            "gpu_instance compute_instance counts_idle_as_capped"
        ),
        ("processes", Process * 32),
        ("xids", ctypes.c_int * 256),
        ("xid_instances", ctypes.c_int * 256),
    ]


class Rule(ctypes.Structure):
    """What happens to a call ("*" for all) on a GPU (-1 for all, and for calls on none)."""

    _fields_ = [("call", ctypes.c_char * 64), ("gpu", ctypes.c_int), ("fault", ctypes.c_int)]


class State(ctypes.Structure):
    _fields_ = [
        *_doubles("gpu_count generation stamps_from_boot origin_s inits unprivileged"),
        *_doubles("disk_fault clock_offset_s slept_s"),  # for machine.c
        ("disk", ctypes.c_char * 1024),
        ("rules", Rule * 16),
        ("cards", Card * MAX_GPUS),
        ("instances", Card * MAX_INSTANCES),
    ]


def map_state(path):
    with open(path, "r+b") as file:
        return State.from_buffer(mmap.mmap(file.fileno(), 0))


def c_declarations():
    """The same structures for the C compiler."""
    names = {ctypes.c_char: "char", ctypes.c_int: "int", ctypes.c_double: "double"}

    def member(name, kind):
        length = f"[{kind._length_}]" if issubclass(kind, ctypes.Array) else ""
        element = kind._type_ if length else kind
        return f"{names.get(element, element.__name__)} {name}{length};"

    return "\n".join(
        f"typedef struct {{ {' '.join(member(*f) for f in kind._fields_)} }} {kind.__name__};"
        for kind in (Process, Card, Rule, State)
    )
