import os
import tempfile
from pathlib import Path

import pytest

# Set before JAX loads. Child processes inherit all of these.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["JAXSTREAM_CACHE"] = str(Path(tempfile.gettempdir()) / f"jaxstream-tests-{os.getuid()}")

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The folder of real annotations, videos and known answers that lies beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("the outside data is not in ../shared")
    return SHARED
