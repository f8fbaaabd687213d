"""Counts what a compiled GPU program would launch, from its text."""

import dataclasses
import math
import re
from collections.abc import Iterator

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) \([^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?([\w.\-]+) = (.*?) ([a-z][a-z\-]*)\((.*?)\)(,.*|)$", re.MULTILINE)
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\w*\[([\d,]*)\]")
_LAUNCHES = ("fusion", "custom-call", "sort", "copy")
_INNER = re.compile(r"(?:body|to_apply|calls|true_computation|false_computation)=%?([\w.\-]+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


@dataclasses.dataclass(frozen=True)
class Operation:
    kind: str  # Such as "fusion".
    bytes: int  # Of its operands and results.
    times: int  # More than once in a loop.
    details: str

    @property
    def is_launch(self) -> bool:
        return self.kind in _LAUNCHES


def _bytes_of(types: str) -> int:
    def size(dtype: str, shape: str) -> int:
        bits = 8 if dtype == "pred" else int(re.sub(r"\D", "", dtype))
        return math.prod(int(side) for side in shape.split(",") if side) * bits // 8

    return sum(size(*array) for array in _ARRAY.findall(types))


def operations(text: str) -> Iterator[Operation]:
    """Of the entry computation, and of each loop and call in it."""
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}

    def within(computation: str, times: int) -> Iterator[Operation]:
        instructions = _INSTRUCTION.findall(bodies[computation])
        sizes = {name: _bytes_of(types) for name, types, *_ in instructions}
        for name, _, kind, operands, details in instructions:
            if kind in ("while", "call", "conditional", "async-start"):
                trips = _TRIPS.search(details)
                for inner in _INNER.findall(details):
                    yield from within(inner, times * (int(trips[1]) if trips else 1))
            else:
                read = sum(sizes.get(operand, 0) for operand in re.findall(r"%([\w.\-]+)", operands))
                yield Operation(kind, sizes[name] + read, times, details)

    return within(next(name for is_entry, name, _ in found if is_entry), 1)
