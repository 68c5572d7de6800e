"""The name of what a frame is calling. `loss.item()` has no frame of its own to tell it."""

import dis
import functools
import re
import sys
from types import CodeType

_CALLS = ("CALL", "PRECALL")
_PUSH_NO_CALLABLE = ("PUSH_NULL", "PRECALL", "KW_NAMES", "POP_", "JUMP_", "NOT_TAKEN")
_NAMED_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")
_TESTS = "(?<!BACKWARD)_IF_(TRUE|FALSE)|TO_BOOL|UNARY_NOT"  # a jump back is only a loop going round
_OPERATORS = {
    "BINARY_SUBSCR": "__getitem__",
    "STORE_SUBSCR": "__setitem__",
    **{name: "bool" for name in dis.opname if re.search(_TESTS, name)},
}


@functools.lru_cache(maxsize=4096)
def called_at(code: CodeType, offset: int) -> str:
    """Empty if the instruction at `offset` is no call."""
    instructions = _instructions(code)
    index = sum(instruction.offset <= offset for instruction in instructions) - 1
    if not instructions[index].opname.startswith(_CALLS):
        return _OPERATORS.get(instructions[index].opname, "")
    index += instructions[index].opname == "PRECALL"
    # What is called takes the stack's slots from the result's on. Its arguments lie above those.
    has_two_slots = sys.version_info >= (3, 11) or instructions[index].opname == "CALL_METHOD"
    above_result = 0
    for later in reversed(range(1, index + 1)):
        above_result -= dis.stack_effect(instructions[later].opcode, instructions[later].arg)
        earlier = instructions[later - 1]
        above_result += earlier.opname == "JUMP_FORWARD"  # of `a if b else c`, only one is pushed
        if above_result <= has_two_slots and not earlier.opname.startswith(_PUSH_NO_CALLABLE):
            return str(earlier.argval) if earlier.opname in _NAMED_LOADS else ""
    return ""


def is_entering(code: CodeType, offset: int) -> bool:
    """Whether a function has yet to run its first line."""
    return offset < 0 or (
        dis.opname[code.co_code[offset]] == "RESUME" and not code.co_code[offset + 1]
    )


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
