"""Writes a text task short enough for GRPO on a laptop: small sums, with one answered in the wanted form."""

import argparse
import itertools
import json
from pathlib import Path

from jaxstream.files import write_text


def _turns(a: int, b: int) -> list[dict[str, str]]:
    answer = f"<think>add</think><answer>{a + b}</answer>"
    return [{"role": "user", "content": f"{a}+{b}?"}, {"role": "assistant", "content": answer}]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.form_task", description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for train.jsonl and validation.jsonl")
    folder = parser.parse_args().out
    rows = [json.dumps({"messages": _turns(1, 1) + _turns(a, b)}) for a, b in itertools.product(range(2, 10), repeat=2)]
    write_text(folder / "validation.jsonl", "".join(f"{row}\n" for row in rows[::4]))
    write_text(folder / "train.jsonl", "".join(f"{row}\n" for number, row in enumerate(rows) if number % 4))


if __name__ == "__main__":
    main()
