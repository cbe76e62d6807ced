"""Countdown puzzles: reach a target from a few numbers, using each once."""

import ast
import json
import operator
import random
import re
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from jaxstream.files import write_text

PUZZLES = {"train": 8192, "validation": 256}

_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_ARITHMETIC = re.compile(r"[0-9+\-*/() ]{1,200}")


class Equation(NamedTuple):
    numbers: tuple[int, ...]
    """These are in ascending order."""
    value: Fraction


def parse(text: str) -> Equation | None:
    """Reads `(3 + 5) * 2`, or the same with a true `= 16`. The text is parsed, and never executed."""
    expression, equals, claim = " ".join(text.replace("×", "*").replace("÷", "/").split()).partition("=")
    if not _ARITHMETIC.fullmatch(expression):
        return None

    def read(node: ast.expr) -> Equation:
        match node:
            case ast.Constant(value=int(number)):
                return Equation((number,), Fraction(number))
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                a, b = read(left), read(right)
                return Equation(tuple(sorted(a.numbers + b.numbers)), _OPERATORS[type(sign)](a.value, b.value))
        raise SyntaxError

    try:
        equation = read(ast.parse(re.sub(r"([0-9)]) *\(", r"\1 ?(", expression).strip(), mode="eval").body)
    except (SyntaxError, ZeroDivisionError):
        return None
    return None if equals and claim.strip() != str(equation.value) else equation


def datasets(folder: Path, split: str) -> tuple[dict[str, Any], ...]:
    return ({"name": "countdown", "dataset_cls": "plain", "anno_file": str(folder / f"countdown-{split}.jsonl")},)


def render(folder: Path) -> None:
    """Writes distinct puzzles as text-only rows of the plain format, each with one solution as its answer."""
    if all((folder / f"countdown-{split}.jsonl").exists() for split in PUZZLES):
        return
    rng, seen = random.Random(0), set[Equation]()
    for split, count in PUZZLES.items():
        rows: list[str] = []
        while len(rows) < count:
            numbers = [rng.randint(1, 50) for _ in range(rng.choice((3, 4)))]
            solution = str(numbers[0])
            for number in numbers[1:]:
                solution = f"({solution} {rng.choice('+-*/')} {number})"
            equation = parse(solution)
            if equation and equation not in seen and equation.value.denominator == 1 and 0 < equation.value <= 100:
                seen.add(equation)
                question = (
                    f"Make {equation.value} from {list(equation.numbers)} with + - * / and brackets, using each number "
                    "once. Reply as <think>your reasoning</think><answer>the expression</answer>."
                )
                rows.append(json.dumps({"query": question, "text": solution[1:-1]}) + "\n")
        write_text(folder / f"countdown-{split}.jsonl", "".join(rows))
