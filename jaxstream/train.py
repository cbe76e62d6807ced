"""Train a streaming video-language model. Running the same command again resumes it."""

import argparse
import html
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxstream import cli, recipes
from jaxstream.errors import UserError
from jaxstream.files import expanded, read_object
from jaxstream.hardware import CARDS


@dataclass(frozen=True, init=False, repr=False)
class Run:
    """A run's folder, and what the run has logged in it so far. It can stand wherever a path to a model can."""

    folder: Path

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        object.__setattr__(self, "folder", expanded(Path(folder)))
        if not (self.folder / "run.json").exists():
            raise UserError(f"{self.folder} is not a run folder: it has no run.json")

    @property
    def history(self) -> list[dict[str, float]]:
        """A dict for each training step, with its `step`, `loss`, `learning_rate` and other metrics."""
        return [entry for entry in self._log() if "loss" in entry]

    @property
    def validations(self) -> list[dict[str, float]]:
        """A dict for each validation, with its `step`, `epoch` and metrics."""
        entries = (entry for entry in self._log() if "loss" not in entry)
        return [{name.removeprefix("eval_"): value for name, value in entry.items()} for entry in entries]

    @property
    def validation(self) -> dict[str, float]:
        """The metrics of the last validation. It is empty if there was none."""
        last = (self.validations or [{}])[-1]
        return {name: value for name, value in last.items() if name not in ("step", "epoch")}

    def _log(self) -> list[dict[str, float]]:
        path = self.folder / "trainer_state.json"
        entries = read_object(path)["log_history"] if path.exists() else []
        return [{name: math.nan if value is None else value for name, value in entry.items()} for entry in entries]

    def _overview(self) -> dict[str, str]:
        last = (self.history or [{"step": 0}])[-1]
        metrics: dict[str, float] = {name: last[name] for name in ("loss", "reward") if name in last}
        metrics |= {f"eval_{name}": x for name, x in self.validation.items() if "/" not in name and "loss_" not in name}
        return {"step": str(last["step"])} | {name: f"{value:.4g}" for name, value in metrics.items()}

    def __fspath__(self) -> str:
        return str(self.folder)

    __str__ = __fspath__

    def __repr__(self) -> str:
        return f"<Run {self.folder}: {', '.join(f'{name} {text}' for name, text in self._overview().items())}>"

    def _repr_html_(self) -> str:
        rows = "".join(f"<tr><th>{html.escape(name)}</th><td>{x}</td></tr>" for name, x in self._overview().items())
        return f"<table><caption>{html.escape(str(self.folder))}</caption>{rows}</table>"


def train(*arguments: str | os.PathLike[str], **settings: Any) -> Run:
    """Trains as the command does, from a recipe or YAML file, `key=value` strings, and settings as keywords.

        run = train("small", data="clips.csv", steps=200, optimizer={"learning_rate": 1e-4})

    Data workers import the calling script, so a script must call this under `if __name__ == "__main__":`.
    """
    config = recipes.load_config(*arguments, **settings)
    from jaxstream.training.trainer import run

    run(config)
    return Run(config.run_dir)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="jaxstream train",
        description=__doc__,
        epilog=f"Recipes: {', '.join(recipes.names())}. With none, a tiny model learns from videos it renders.",
    )
    parser.add_argument(
        "arguments",
        nargs="*",
        metavar="[RECIPE | FILE.yaml] key=value",
        help="settings such as data=FILE run_dir=DIR steps=N model.base=ID_OR_DIR",
    )
    parser.add_argument("--settings", action="store_true", help="print every setting's value, and stop")
    parser.add_argument("--dry-run", action="store_true", help="check the config and data, print the plan, and stop")
    parser.add_argument("--plan-for", choices=CARDS, help="a dry run for these devices, not this machine's")
    parser.add_argument("--devices", type=int, default=1, metavar="N", help="how many, with --plan-for")
    options, unknown = parser.parse_known_intermixed_args(argv)
    if options.devices < 1 or (options.devices > 1 and not options.plan_for):
        parser.error("--devices takes a count of 1 or more, and goes with --plan-for")

    def command() -> None:
        if unknown:
            flag = unknown[0].partition("=")[0]
            hint = recipes.hint(flag.lstrip("-").replace("-", "_"))
            parser.error(f"{flag} is not an option, and a setting looks like key=value; {hint}")
        elif options.settings:
            print(recipes.to_yaml(recipes.load_config(*options.arguments)), end="")
        elif options.dry_run or options.plan_for:
            config = recipes.load_config(*options.arguments)
            from jaxstream.training.dry_run import dry_run

            print(dry_run(config, options.plan_for, options.devices))
        else:
            train(*options.arguments)

    cli.run(command)


if __name__ == "__main__":
    main()
