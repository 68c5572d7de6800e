"""The driver's Xid error codes, in plain words. The actions are those of NVIDIA's catalogue."""

APPLICATION_ERRORS = frozenset({13, 31, 43, 45, 68, 109})
"""Those that NVIDIA's device plugin puts down to a program, and for which it keeps a GPU in use."""

_DEBUG = "Usually a bug in the program; try it under compute-sanitizer"
_RESTART_AND_DEBUG = "Restart the program; if it comes back, check the program and its CUDA version"
_RESTART = "Restart the program; if it comes back, have the card checked"
_RESET = "Reset the GPU; if it comes back, have the card checked"
_RESET_AND_UPDATE = "Reset the GPU; if it comes back, check the driver and the firmware"
_RESET_IF_UVM = "If programs use unified memory, reset the GPU"
_NVLINK = "If the kernel log calls it fatal, reset the GPU; if it comes back, have the link checked"
_WATCH = "Nothing to do now; if it comes back, report it to the card's vendor"
_WATCH_PROGRAM = "Nothing to do now; if it comes back, check the program"
_NOTHING = "Nothing to do"
_WARNINGS = (_WATCH, _WATCH_PROGRAM, _NOTHING)

_COPY_ENGINES = (39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136))
_MEDIA_ENGINES = (60, 82, 83, 84, 86, 88, 89, *range(96, 106), 139)

_MEANINGS = {
    8: ("the GPU stopped processing", _RESTART),
    **dict.fromkeys((11, 25, 32), ("a stream of commands was invalid", _RESTART_AND_DEBUG)),
    13: ("a program's kernel did something illegal, such as reading out of bounds", _DEBUG),
    31: ("a program's kernel touched memory that is not its own", _DEBUG),
    **dict.fromkeys((37, 38), ("the driver's firmware reported an error", _WATCH)),
    **dict.fromkeys(_COPY_ENGINES, ("a copy engine failed", _RESTART)),
    43: ("a program was stopped after an error of its own", "The GPU itself is well"),
    44: ("the graphics engine failed during a context switch", _WATCH),
    45: (
        "the driver cleaned up after a program that was killed or failed",
        "Go by any other Xid that came with it",
    ),
    46: ("the GPU stopped processing", _RESET),
    48: ("a memory error that ECC could not correct", _RESET),
    54: ("the card's auxiliary power is not connected", "Check its power cables"),
    **dict.fromkeys(_MEDIA_ENGINES, ("a video or image engine failed", _RESTART)),
    61: ("an internal microcontroller reached a breakpoint", _RESET),
    62: ("an internal microcontroller halted", _RESET),
    63: ("a bad memory page or row is being taken out of use", "The next reset completes it"),
    64: (
        "a bad memory page or row could not be taken out of use",
        "Reset the GPU now, and have the card checked",
    ),
    **dict.fromkeys((66, 67), ("the driver made an illegal access", _WATCH)),
    68: ("the video decoder failed on a program's work", "Restart the program"),
    69: ("the graphics engine refused a command", _RESTART_AND_DEBUG),
    74: ("an NVLink failed", "Reset the GPU; if it comes back, check the link's hardware"),
    78: ("a virtual GPU could not start", "Update the host's and the guest's drivers"),
    79: ("the GPU has fallen off the bus", "Reboot; check its power, cooling and seating"),
    80: ("commands were corrupted on their way to the GPU", _RESTART_AND_DEBUG),
    92: ("correctable memory errors are frequent", _WATCH),
    93: ("the infoROM has been written more often than it was made for", _WATCH),
    94: ("a memory error, contained to one program", "Restart that program"),
    95: ("a memory error that could not be contained", _RESET),
    **dict.fromkeys((106, 107), ("a test message of the management bus", _NOTHING)),
    108: ("an address from another GPU, over NVLink, could not be translated", _WATCH_PROGRAM),
    109: ("a program's context switch timed out", "Reset the GPU, and restart the program"),
    110: ("a security fault", _RESET_AND_UPDATE),
    119: ("the GPU's system processor (GSP) did not answer", _RESET_AND_UPDATE),
    120: ("the GPU's system processor (GSP) failed", _RESET_AND_UPDATE),
    121: ("an error on the link between the CPU and the GPU (C2C)", _WATCH),
    136: ("an NVLink could not be trained", "Reset the GPU; if it comes back, check the link"),
    137: ("an access over NVLink was not allowed", _WATCH_PROGRAM),
    140: ("a memory error from which the driver could not recover", _RESET),
    141: ("an error in CUDA's fast path", _WATCH),
    142: ("a video encoder failed", "Report it to the card's vendor"),
    143: ("the GPU could not be initialized", _RESET),
    144: ("an NVLink error, in its SAW unit", _NVLINK),
    145: ("an NVLink error, in its RLW unit", _NVLINK),
    146: ("an NVLink error, in its TLW unit", _NVLINK),
    147: ("an NVLink error, in its TREX unit", _NVLINK),
    148: ("an NVLink error, in its NVLPW_CTRL unit", _NVLINK),
    149: ("an NVLink error, in its NETIR unit", _NVLINK),
    150: ("an NVLink error, in its MSE unit", _NVLINK),
    151: ("the keys of confidential computing could not be rotated", "Restart the virtual machine"),
    154: ("another error has changed what the GPU needs to recover", "See the kernel log"),
    155: ("software took an NVLink down", "Reset the GPU; if it comes back, find what did so"),
    156: ("a faulty part of the GPU is being taken out of use", "Reset the GPU"),
    157: ("a faulty part of the GPU could not be taken out of use", _WATCH),
    158: ("a fatal timeout in the GPU", _RESET),
    159: ("an error on the coherent link to the CPU (CHI)", _RESET_IF_UVM),
    160: ("a faulty memory channel is being taken out of use", _WATCH),
    161: ("a faulty memory channel could not be taken out of use", _WATCH),
    162: ("power smoothing is on again", _NOTHING),
    163: ("power smoothing has turned itself off", _WATCH),
    164: ("the circuit for power smoothing is near the end of its life", _WATCH),
    165: ("the circuit for power smoothing is worn out, and stays off", _WATCH),
    171: ("the memory error of Xid 48 was in DRAM", "Go by Xid 48"),
    172: ("the memory error of Xid 48 was in SRAM", "Go by Xid 48"),
}


def explain_xid(code: int) -> str:
    if code not in _MEANINGS:
        return f"Xid {code}. Look it up in NVIDIA's Xid catalogue, and see the kernel log."
    meaning, advice = _MEANINGS[code]
    if code in APPLICATION_ERRORS:
        return f"Xid {code}, an application's error: {meaning}. {advice}."
    return f"Xid {code}: {meaning}. {advice}."


def is_only_a_warning(code: int | None) -> bool:
    """Whether the catalogue lets programs and the GPU carry on."""
    return code == 63 or (code in _MEANINGS and _MEANINGS[code][1] in _WARNINGS)
