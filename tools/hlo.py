"""Counts the work in a program that XLA has compiled for a GPU, from the text of its HLO.

A jaxpr hides what the compiler adds, such as copies and duplicated matmuls, and `cost_analysis()` counts a loop's
body once. Here every kernel counts as often as it runs. A loop with no fixed trip count counts as one turn.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal["matmul", "attention", "collective", "other"]

COMPUTE_BOUND = 100
"""The FLOPs for each byte moved above which a matmul is taken to be limited by arithmetic. LoRA's have under 20."""

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([a-z-]+)\((.*?)\)(?:, (.*))?")
_ARRAY = re.compile(r"([a-z]+\d*\w*)\[([\d,]*)\]")
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier", "after-all", "partition-id"}
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_PARTIAL_READS = ("slice", "dynamic-slice", "gather")
_IN_PLACE = {"dynamic-update-slice": 1, "scatter": 2}
"""The operand that holds what each of these writes into its first one."""


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) if bits else 8) // 8


class Instruction(NamedTuple):
    name: str
    results: tuple[Array, ...]
    opcode: str
    operands: tuple[str, ...]
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.results)

    def attribute(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


Computation = dict[str, Instruction]


@dataclass(frozen=True)
class Kernel:
    instruction: Instruction
    kind: Kind
    inputs: tuple[Array, ...]
    runs: int
    loops: int
    """How many loops lie around it."""
    flops: int
    bytes: int
    """Read from device memory and written to it. Both counts are for one run."""

    @property
    def is_memory_bound(self) -> bool:
        return self.kind == "other" or (self.kind == "matmul" and self.flops < COMPUTE_BOUND * self.bytes)


class Program:
    def __init__(self, text: str) -> None:
        self._computations: dict[str, Computation] = {}
        for line in text.splitlines():
            if header := _COMPUTATION.fullmatch(line):
                current = self._computations[header[2]] = {}
                entry = current if header[1] else None
            elif found := _INSTRUCTION.fullmatch(line):
                name, result, opcode, operands, attributes = found.groups()
                arrays = tuple(Array(t, tuple(map(int, filter(None, s.split(","))))) for t, s in _ARRAY.findall(result))
                names = (operands,) if opcode == "parameter" else tuple(re.findall(r"%([^\s,]+)", operands))
                current[name] = Instruction(name, arrays, opcode, names, attributes or "")
        if not entry:
            raise ValueError("the text does not end with an entry computation")
        self.kernels = list(self._walk(entry, runs=1, loops=0))

    @property
    def matmul_flops(self) -> int:
        """Those outside fused attention."""
        return sum(kernel.runs * kernel.flops for kernel in self.kernels)

    @property
    def memory_bound_bytes(self) -> int:
        return sum(kernel.runs * kernel.bytes for kernel in self.kernels if kernel.is_memory_bound)

    def of_kind(self, kind: Kind) -> list[Kernel]:
        return [kernel for kernel in self.kernels if kernel.kind == kind]

    def _called(self, instruction: Instruction, role: str = "calls") -> Computation:
        return self._computations[instruction.attribute(rf"\b{role}=%([^\s,]+)")]

    def _walk(self, computation: Computation, runs: int, loops: int) -> Iterator[Kernel]:
        for instruction in computation.values():
            opcode = instruction.opcode
            if opcode == "while":
                trips = int(instruction.attribute(r'known_trip_count":\{"n":"(\d+)') or 1)
                yield from self._walk(self._called(instruction, "body"), runs * trips, loops + 1)
            elif opcode in ("call", "async-start"):
                yield from self._walk(self._called(instruction, "(?:to_apply|calls)"), runs, loops)
            elif opcode == "conditional":
                raise ValueError(f"{instruction.name} is a conditional, whose work depends on the data")
            elif opcode not in _FREE and not opcode.endswith("-done"):
                inputs = tuple(array for name in instruction.operands for array in computation[name].results)
                kind, flops, moved = self._work(instruction, computation)
                yield Kernel(instruction, kind, inputs, runs, loops, flops, moved)

    def _work(self, instruction: Instruction, computation: Computation) -> tuple[Kind, int, int]:
        operands = [computation[name] for name in instruction.operands]
        target = instruction.attribute(r'custom_call_target="([^"]+)')
        if instruction.opcode.startswith(_COLLECTIVES):
            return "collective", 0, sum(operand.bytes for operand in operands)
        if instruction.opcode.startswith("fusion"):
            fused = self._called(instruction)
            parts = [self._work(inner, fused) for inner in fused.values() if inner.opcode not in _FREE]
            kind = next((kind for kind, _, _ in parts if kind != "other"), "other")
            return kind, sum(flops for _, flops, _ in parts), _fusion_bytes(fused)
        read = sum(operand.bytes for operand in operands)
        if target.startswith("__cublas"):
            config = json.loads(instruction.attribute(r"backend_config=(\{.*\})"))["gemm_backend_config"]
            axes = config["dot_dimension_numbers"]["lhs_contracting_dimensions"]
            return "matmul", _flops(instruction, operands[0], axes), read + instruction.results[0].bytes
        if instruction.opcode == "dot":
            axes = re.findall(r"\d+", instruction.attribute(r"lhs_contracting_dims=(\S+)"))
            return "matmul", _flops(instruction, operands[0], axes), read + instruction.bytes
        return "attention" if target.startswith("__cudnn$fmha") else "other", 0, read + instruction.bytes


def _flops(matmul: Instruction, left: Instruction, contracted: list[str]) -> int:
    return 2 * matmul.results[0].size * math.prod(left.results[0].shape[int(axis)] for axis in contracted)


def _fusion_bytes(fused: Computation) -> int:
    """An input that is only sliced counts as its slices, and an update in place as the part that it writes."""

    def read(value: Instruction) -> int:
        total = 0
        for user in (user for user in fused.values() if value.name in user.operands):
            is_first = user.operands[0] == value.name
            if user.opcode == "bitcast":
                total += read(user)
            elif is_first and user.opcode in _PARTIAL_READS:
                total += user.bytes
            elif not (is_first and user.opcode in _IN_PLACE):
                total += value.bytes
        return min(total, value.bytes)

    def written(value: Instruction) -> int:
        if value.opcode in ("tuple", "bitcast"):
            return sum(written(fused[name]) for name in value.operands)
        if value.opcode in _IN_PLACE:
            return fused[value.operands[_IN_PLACE[value.opcode]]].bytes
        return value.results[0].bytes if value.opcode == "custom-call" else value.bytes

    *_, root = fused.values()
    return sum(read(value) for value in fused.values() if value.opcode == "parameter") + written(root)
