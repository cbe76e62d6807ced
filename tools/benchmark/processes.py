"""What the benchmarks share: a scratch folder, the machine's description, and processes that have its device alone."""

import contextlib
import multiprocessing
import os
import platform
import re
import resource
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from jaxstream.config import Settings
from jaxstream.errors import UserError
from jaxstream.files import write_json
from jaxstream.hardware import usable_cores

ROOT = Path(__file__).resolve().parents[2]

T = TypeVar("T")

_VECTORS = {"AVX-512": ("X86_V4", "AVX512F"), "AVX2": ("X86_V3", "AVX2"), "SVE": ("SVE",), "NEON": ("ASIMD",)}
"""The widest first, each with NumPy's names for it."""


class Machine(Settings):
    platform: str
    device: str
    dtype: str
    peak_flops: float
    processor: str
    versions: dict[str, str]

    @property
    def torch_device(self) -> str:
        """For a process that has imported PyTorch."""
        import torch

        if self.platform == "gpu" and not torch.cuda.is_available():
            raise UserError("JAX sees a GPU and PyTorch does not; install a CUDA build of torch")
        return "cuda" if self.platform == "gpu" else "cpu"

    def lines(self) -> list[str]:
        hardware = self.processor if self.platform == "cpu" else f"{self.device}, {self.processor}"
        return [
            f"Hardware: {hardware}; its matmul peak is {self.peak_flops / 1e12:.3g} TFLOP/s.",
            f"Versions: {', '.join(f'{name} {version}' for name, version in self.versions.items())}.",
        ]

    def record(self, path: Path | None, **measurements: Any) -> None:
        """Writes all that has been measured so far, so that a benchmark that is cut short leaves it behind."""
        if path:
            write_json(path, {"machine": self.model_dump(), **measurements})


def processor() -> str:
    description = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", description.read_text() if description.exists() else "", re.M))
    family = f" (family {facts['cpu family']})" if "cpu family" in facts else ""
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    found = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    vectors = next((name for name, signs in _VECTORS.items() if found.intersection(signs)), "no wide vectors")
    return f"{usable_cores()} cores of {facts.get('model name', platform.machine())}{family} with {vectors}"


def _describe_machine() -> Machine:
    import jax

    from jaxstream import runtime
    from jaxstream.runtime import peak_flops

    runtime.start()
    device, dtype, versions = jax.devices()[0], runtime.compute_dtype("auto"), {"python": platform.python_version()}
    if device.platform not in ("gpu", "cpu"):
        raise UserError(f"the benchmark runs on a GPU or a CPU, and JAX found a {device.platform}")
    for package in ("jax", "flax", "torch", "transformers", "peft", "av", "opencv-python-headless"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return Machine(
        platform=device.platform,
        device=device.device_kind,
        dtype=dtype.name,
        peak_flops=peak_flops(dtype),
        processor=processor(),
        versions=versions,
    )


@contextlib.contextmanager
def workbench() -> Iterator[tuple[Path, Machine]]:
    """A scratch folder, and the machine. Caches start empty, unless JAX_COMPILATION_CACHE_DIR names one."""
    with tempfile.TemporaryDirectory(prefix="jaxstream-benchmark-") as folder:
        os.environ["JAXSTREAM_CACHE"] = str(Path(folder, "jaxstream-cache"))
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(folder, "torch-cache"))
        os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # about the rows that a loader leaves unread
        # One device for every side.
        os.environ["JAX_NUM_CPU_DEVICES"] = "1"
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        yield Path(folder), alone(_describe_machine)


def alone(function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function` in a new process, which has the device to itself and gives it back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            raise UserError(f"the process of {function.__name__} was killed; it may have run out of memory") from None


def peak_host_bytes() -> int:
    status = Path("/proc/self/status")
    # Linux carries `ru_maxrss` over from the parent process. macOS does not, and counts it in bytes.
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return 1024 * int(found[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
