"""Counts what one call of a compiled program does on one device, from its optimized HLO.

Every kernel is taken to read each operand whole and to write its result, with no cache between
kernels. A conditional counts as its cheapest branch, so the counts are those of an ordinary step.
"""

import math
import re
from collections import Counter
from typing import NamedTuple

_NO_WORK = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier")
_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "reduce-scatter", "collective-permute")
_HEADER = re.compile(r"(?P<is_entry>ENTRY )?%(?P<name>\S+) .*\{$")
_INSTRUCTION = re.compile(
    r" +(?:ROOT )?%(?P<name>\S+) = (?P<shape>.*?) "
    r"(?P<opcode>[a-z][a-z-]*)\((?P<operands>.*?)\)(?P<attributes>, .*)?$"
)
_ARRAY = re.compile(r"(?:pred|[a-z]+(?P<bits>\d+)\w*)\[(?P<dimensions>[\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")


class Instruction(NamedTuple):
    opcode: str
    size: int  # of the result, in bytes
    operands: set[str]
    attributes: str


def count(hlo, choose=min):
    """`bytes`, `kernels`, `branches`, `loops` and `collectives`. `max` takes the largest branch."""
    computations, entry = _parse(hlo)

    def called(instruction):
        return [name for name in _NAME.findall(instruction.attributes) if name in computations]

    def is_collective(instruction):
        if instruction.opcode == "async-start":
            return bool(of(called(instruction)[0])["collectives"])
        return instruction.opcode.startswith(_COLLECTIVES)

    def of(name):
        body, total = computations[name], Counter()
        for instruction in body.values():
            if instruction.opcode == "conditional":
                total += choose(map(of, called(instruction)), key=lambda c: c["bytes"])
                total["branches"] += 1
            elif instruction.opcode == "while":
                trips = re.search(r'known_trip_count":\{"n":"(\d+)', instruction.attributes)
                once = of(re.search(r"body=%([\w.-]+)", instruction.attributes)[1])
                total += {key: n * int(trips[1] if trips else 1) for key, n in once.items()}
                total["loops"] += 1
            elif instruction.opcode == "call":
                total += of(called(instruction)[0])
            elif instruction.opcode not in _NO_WORK and not instruction.opcode.endswith("-done"):
                read = sum(body[operand].size for operand in instruction.operands)
                total.update(
                    bytes=read + instruction.size,
                    kernels=1,
                    collectives=is_collective(instruction),
                )
        return total

    return of(entry)


def _parse(hlo):
    """The instructions of each computation by name, and the name of the entry computation."""
    computations, entry, body = {}, None, {}
    for line in hlo.splitlines():
        if header := _HEADER.match(line):
            body = computations[header["name"]] = {}
            entry = header["name"] if header["is_entry"] else entry
        elif match := _INSTRUCTION.match(line):
            body[match["name"]] = Instruction(
                match["opcode"],
                _bytes_in(match["shape"]),
                set(_NAME.findall(match["operands"])),
                match["attributes"] or "",
            )
    return computations, entry


def _bytes_in(shape):
    return sum(
        int(bits or 8) * math.prod(map(int, re.findall(r"\d+", dimensions))) // 8
        for bits, dimensions in _ARRAY.findall(shape)
    )
