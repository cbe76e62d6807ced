import os
import re
import tempfile
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"
SLOWEST = ("test_benchmark", "test_failures", "test_default_run", "test_family_runs", "test_train", "test_grpo")


def pytest_configure(config):
    """Runs before JAX loads. Child processes inherit all of this. Under `-m gpu`, JAX is left to find a GPU."""
    if not re.search(r"(?<!not )\bgpu\b", config.option.markexpr):
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
        # Most tests spend their time in the compiler, on models too small to gain from its work.
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # PyTorch's idle threads would spin on other workers' cores.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    os.environ["JAXSTREAM_CACHE"] = str(Path(tempfile.gettempdir()) / f"jaxstream-tests-{os.getuid()}")
    from jaxstream import runtime

    runtime.set_xla_flags()  # as every command does, and before any test starts a backend


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.stem not in SLOWEST)


@pytest.fixture(scope="session")
def shared():
    """The folder of real annotations, videos and known answers that lies beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("the outside data is not in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The settings of a small run. Its files are shared, so a test that harms them writes its own."""
    from tests.small_runs import write_inputs

    return write_inputs(tmp_path_factory.mktemp("small"))
