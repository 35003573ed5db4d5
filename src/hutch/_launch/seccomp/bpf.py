"""A small assembler for seccomp's classic BPF.

A filter is written as a decision: an action, or a test that chooses between two further decisions.

    if_equal(argument(0), AF_UNIX, ALLOW, fail(EAFNOSUPPORT))

Decisions are plain values, so equal ones are assembled once and shared. Only instructions that the
kernel can emulate are used, which lets it cache every call that is allowed by its number alone.
"""

import struct
from collections.abc import Mapping, Sequence

# An action, or (field, jump opcode, operand, decision if true, decision if false).
Decision = int | tuple[int, int, int, "Decision", "Decision"]

ALLOW = 0x7FFF0000
LOG = 0x7FFC0000
TRACE = 0x7FF00000
NOTIFY = 0x7FC00000
ERRNO = 0x00050000
TRAP = 0x00030000
KILL_THREAD = 0x00000000
KILL_PROCESS = 0x80000000

# Fields are the offsets of 32-bit words in `struct seccomp_data`, on a little-endian machine.
NUMBER = 0
ARCH = 4

INSTRUCTION = struct.Struct("=HBBI")
MAX_INSTRUCTIONS = 4096

_LOAD = 0x20
_JUMP = 0x05
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_AT_LEAST = 0x35
_JUMP_IF_ANY_BIT = 0x45
_RETURN = 0x06
_LONGEST_BRANCH = 255
_LONGEST_CHAIN = 3


def fail(error: int) -> int:
    """Skip the call and set errno. With 0, the call appears to succeed."""
    return ERRNO | error


def argument(index: int) -> int:
    """The low half of an argument: all that the kernel reads of an `int`.

    Comparing the high half as well would let a caller dodge a rule by setting bits there.
    """
    return 16 + 8 * index


def if_equal(field: int, value: int, then: Decision, otherwise: Decision) -> Decision:
    return (field, _JUMP_IF_EQUAL, value, then, otherwise)


def if_at_least(field: int, value: int, then: Decision, otherwise: Decision) -> Decision:
    return (field, _JUMP_IF_AT_LEAST, value, then, otherwise)


def if_any_bit(field: int, mask: int, then: Decision, otherwise: Decision) -> Decision:
    return (field, _JUMP_IF_ANY_BIT, mask, then, otherwise)


def if_one_of(field: int, values: Sequence[int], then: Decision, otherwise: Decision) -> Decision:
    for value in reversed(values):
        otherwise = if_equal(field, value, then, otherwise)
    return otherwise


def if_null(index: int, then: Decision, otherwise: Decision) -> Decision:
    """Test all 64 bits of a pointer argument."""
    low = argument(index)
    return if_equal(low, 0, if_equal(low + 4, 0, then, otherwise), otherwise)


def switch(field: int, cases: Mapping[int, Decision], otherwise: Decision) -> Decision:
    """Choose among many values by binary search, over runs of values that are decided alike."""
    runs: list[tuple[int, Decision]] = []
    for start in sorted({0, *cases, *(value + 1 for value in cases)} - {1 << 32}):
        decision = cases.get(start, otherwise)
        if not runs or runs[-1][1] != decision:
            runs.append((start, decision))
    return _search(field, runs, 1 << 32)


def _search(field: int, runs: list[tuple[int, Decision]], end: int) -> Decision:
    # A lone value costs two comparisons as a range and one as an exception to its surroundings.
    ends = [start for start, _ in runs[1:]] + [end]
    wide = [then for (start, then), stop in zip(runs, ends, strict=True) if stop - start > 1]
    decision = wide[0] if wide else runs[0][1]
    exceptions = [run for run in runs if run[1] != decision]
    if len(exceptions) <= _LONGEST_CHAIN and all(then == decision for then in wide):
        for value, then in exceptions:
            decision = if_equal(field, value, then, decision)
        return decision
    middle = len(runs) // 2
    pivot = runs[middle][0]
    upper, lower = _search(field, runs[middle:], end), _search(field, runs[:middle], pivot)
    return if_at_least(field, pivot, upper, lower)


def assemble(decision: Decision) -> bytes:
    """Return the array of `struct sock_filter` that makes this decision."""
    # Jumps only go forward, so the program is built from its end, where targets are already known.
    backwards: list[bytes] = []
    placed: dict[tuple[Decision, bool], int] = {}

    def emit(opcode: int, operand: int, if_true: int = 0, if_false: int = 0) -> int:
        backwards.append(INSTRUCTION.pack(opcode, if_true, if_false, operand))
        return len(backwards)

    def distance(target: int) -> int:
        return len(backwards) - target

    def within_reach(target: int) -> int:
        # One short of the limit: the branch's other target may need a long jump in between.
        return target if distance(target) < _LONGEST_BRANCH else emit(_JUMP, distance(target))

    def place(node: Decision, loaded: int | None) -> int:
        needs_load = not isinstance(node, int) and node[0] != loaded
        if known := placed.get((node, needs_load)):
            return known
        if isinstance(node, int):
            emit(_RETURN, node)
        else:
            field, opcode, operand, then, otherwise = node
            targets = place(then, field), place(otherwise, field)
            if_true, if_false = map(within_reach, targets)
            emit(opcode, operand, distance(if_true), distance(if_false))
            if needs_load:
                emit(_LOAD, field)
        placed[node, needs_load] = len(backwards)
        return len(backwards)

    place(decision, None)
    if len(backwards) > MAX_INSTRUCTIONS:
        raise ValueError(f"{len(backwards)} instructions; the kernel takes {MAX_INSTRUCTIONS}")
    return b"".join(reversed(backwards))
