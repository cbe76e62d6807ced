"""Train a streaming video-language model. Running the same command again resumes it."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxstream import cli, recipes
from jaxstream.hardware import CARDS


@dataclass(frozen=True)
class Run:
    """A run's folder, and what the run logged in it. It can stand wherever a path to a model can."""

    folder: Path

    def __fspath__(self) -> str:
        return str(self.folder)


def train(*arguments: str) -> Run:
    """Trains as the command does, from a recipe or YAML file and `key=value` settings. Returns the run folder.

    Data workers import the calling script, so call this under `if __name__ == "__main__":`.
    """
    config = recipes.load_config(*arguments)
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
    options = parser.parse_intermixed_args(argv)
    if options.devices < 1 or (options.devices > 1 and not options.plan_for):
        parser.error("--devices takes a count of 1 or more, and goes with --plan-for")

    def command() -> None:
        if options.settings:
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
