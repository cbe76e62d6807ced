"""The data and the base that a run makes for itself: `data=demo`, `data=countdown` and `model.base=demo`."""

from pathlib import Path

from jaxstream.config import COUNTDOWN, DEMO, Config
from jaxstream.data import prompts
from jaxstream.demo import countdown, shapes
from jaxstream.demo.random_model import SHAPES, write_random_base


def make(config: Config, folder: Path) -> None:
    """Writes what the config asks for. What is there already stays as it is."""
    if config.data == Path(DEMO):
        shapes.render(folder.absolute())
    if config.data == Path(COUNTDOWN):
        countdown.render(folder)
    if config.model.base == DEMO and not (folder / "base" / "config.json").exists():
        texts = [config.prompts.system, *shapes.texts(), *prompts.INSTRUCTIONS, *prompts.QUERY_WORDINGS]
        write_random_base(folder / "base", SHAPES["tiny"], texts * 2 + shapes.texts() * 20)


def expanded(config: Config, folder: Path) -> Config:
    """Gives the config with the files in `folder` in place of those names."""
    if config.data in (Path(DEMO), Path(COUNTDOWN)):
        datasets = shapes.datasets if config.data == Path(DEMO) else countdown.datasets
        train, held_out = datasets(folder, "train"), datasets(folder, "validation")
        validation = config.validation.replace(data=config.validation.data or held_out)
        config = config.replace(data=train, validation=validation)
    if config.model.base == DEMO:
        config = config.replace(model=config.model.replace(base=str(folder / "base")))
    return config
