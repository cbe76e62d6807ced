import ast
from pathlib import Path

import pytest

import jaxstream

ROOT = Path(jaxstream.__file__).parent
LAYERS = ("training", "inference", "weights", "model", "data", "metrics")
BELOW_ALL = {"config", "console", "errors", "files", "plugins"}
COMMANDS = {"cli", "train", "convert", "watch", "serve", "predict", "evaluate"}


def imported(layer):
    """The parts of jaxstream, and the libraries, that a layer imports when it runs."""
    names = set()
    for file in (ROOT / layer).rglob("*.py"):
        tree = ast.parse(file.read_bytes())
        tree.body = [x for x in tree.body if not (isinstance(x, ast.If) and ast.unparse(x.test) == "TYPE_CHECKING")]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names |= {f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names}
    ours = {name.split(".")[1] for name in names if name.startswith("jaxstream.")}
    return ours - {layer}, {name.split(".")[0] for name in names}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_down_the_layers(layer):
    ours, libraries = imported(layer)
    assert ours and ours.isdisjoint({*COMMANDS, *LAYERS[: LAYERS.index(layer)]})
    assert ("orbax" in libraries) == (layer == "weights") and "torch" not in libraries
    if layer in ("data", "metrics"):
        assert ours <= BELOW_ALL and "jax" not in libraries
