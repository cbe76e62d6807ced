"""python -m tools.benchmark [NAME] [options]. NAME is a module here with a `main`, or else `training`."""

import importlib
import sys
from pathlib import Path


def main(argv: list[str]) -> None:
    # Found by reading, since importing them all would load JAX and PyTorch into every benchmark.
    modules = sorted(Path(__file__).parent.glob("[a-z]*.py"))
    names = [path.stem for path in modules if "\ndef main(" in path.read_text(encoding="utf-8")]
    name, options = (argv[0], argv[1:]) if argv and not argv[0].startswith("-") else ("training", argv)
    if name not in names:
        sys.exit(f"there is no benchmark called {name}; choose from {', '.join(names)}")
    if argv in (["-h"], ["--help"]):
        print(f"usage: python -m tools.benchmark [{' | '.join(names)}] [options]\n")
    importlib.import_module(f"tools.benchmark.{name}").main(options)


if __name__ == "__main__":
    main(sys.argv[1:])
