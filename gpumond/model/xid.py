"""The driver's Xid error codes, in plain words."""

_PROGRAM = "Usually a bug in the program; try it under compute-sanitizer"
_RESET = "Reset the GPU; if it comes back, have the card checked"

_MEANINGS = {
    8: ("the GPU stopped processing", "Restart the program; check cooling if it comes back"),
    13: ("a kernel did something illegal, such as reading out of bounds", _PROGRAM),
    31: ("a kernel touched memory that is not its own", _PROGRAM),
    32: ("commands were corrupted on their way to the GPU", "Check the PCIe slot and riser"),
    43: ("the GPU stopped a program after a fault in it", "The GPU itself is well"),
    45: ("the driver cleaned up after a program that was killed or failed", "Harmless if alone"),
    48: ("a memory error that ECC could not correct", _RESET),
    61: ("an internal microcontroller reached a breakpoint", _RESET),
    62: ("an internal microcontroller halted", _RESET),
    63: ("a bad memory page or row is being taken out of use", "Reset the GPU when convenient"),
    64: ("a bad memory page or row could not be taken out of use", "Have the card checked"),
    68: ("the video decoder failed", "Restart the program"),
    74: ("an NVLink failed", "Reset the GPU; if it comes back, check the link's hardware"),
    79: ("the GPU has fallen off the bus", "Reboot; check its power, cooling and seating"),
    92: ("correctable memory errors are frequent", "Plan to have the card checked"),
    94: ("a memory error, contained to one program", "Restart that program"),
    95: ("a memory error that could not be contained", _RESET),
    109: ("a context switch timed out", _RESET),
    119: ("the GPU's system processor (GSP) did not answer", _RESET),
    120: ("the GPU's system processor (GSP) failed", _RESET),
    140: ("a memory error from which the driver could not recover", _RESET),
    154: ("another error has changed what the GPU needs to recover", "See the kernel log"),
}


def explain_xid(code: int) -> str:
    if code not in _MEANINGS:
        return f"Xid {code}. Look it up in NVIDIA's Xid catalogue, and see the kernel log."
    meaning, advice = _MEANINGS[code]
    return f"Xid {code}: {meaning}. {advice}."
