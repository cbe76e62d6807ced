"""The shape of the source: which way imports run, and what its classes are called."""

import ast
from collections import Counter
from pathlib import Path

import pytest

import jaxstream

ROOT = Path(jaxstream.__file__).parent
LAYERS = ("server", "training", "demo", "evaluation", "inference", "weights", "model", "data")
COMMANDS = {"cli", "train", "convert", "watch", "serve", "predict", "evaluate"}


def nodes(paths):
    return (node for path in paths for node in ast.walk(ast.parse(path.read_bytes())))


def imported(paths):
    """The parts of jaxstream, and the libraries, that these files import anywhere."""
    names = set()
    for node in nodes(paths):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names |= {f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names}
    ours = {name.split(".")[1] for name in names if name.startswith("jaxstream.")}
    return ours, {name.split(".")[0] for name in names}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_down_the_layers(layer):
    ours, libraries = imported((ROOT / layer).rglob("*.py"))
    assert ours and ours.isdisjoint({*COMMANDS, *LAYERS[: LAYERS.index(layer)]})
    assert ("orbax" in libraries) == (layer == "weights") and "torch" not in libraries
    assert layer != "data" or "jax" not in libraries


def test_the_small_modules_lie_below_every_layer():
    ours, _ = imported(path for path in ROOT.glob("[a-z]*.py") if path.stem not in COMMANDS)
    assert ours and ours.isdisjoint({*COMMANDS, *LAYERS})


def test_metrics_are_plain_numpy():
    ours, libraries = imported((ROOT / "evaluation" / "metrics").glob("*.py"))
    assert "numpy" in libraries and "jax" not in libraries and ours <= {"evaluation"}


def test_no_two_classes_share_a_name():
    names = Counter(node.name for node in nodes(ROOT.rglob("*.py")) if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
