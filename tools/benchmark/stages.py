"""The whole benchmark for one card, in stages that each end within a time limit and need no network.

Each stage leaves its measurements in OUT/STAGE.json as it takes them, and its tables in OUT/results.md.
On a CPU the same stages run at the quarter shape, as a rehearsal.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from jaxstream import cli, console
from jaxstream.files import cache_home
from tools.benchmark.processes import ROOT

STAGES = {
    "precision": "precision",
    "recipe": "training --sides jaxstream recipe",
    "watch": "watch --long-frames 0",
    "qwen3-vl": "training --shape qwen3-vl --sides jaxstream recipe",
    "qwen3-vl-watch": "watch --shape qwen3-vl --long-frames 0",
    "tuned": "training --sides jaxstream jaxstream-cached tuned tuned-cached",
    "profile": "profile",
}
"""In order of worth, each with its arguments to `python -m tools.benchmark`."""


def run_stage(name: str, command: Sequence[str], out: Path, minutes: float) -> bool:
    """Returns whether the stage passed. One that overruns is stopped, with every process that it has started."""
    began = time.monotonic()
    with (out / "results.md").open("a", encoding="utf-8") as results, tempfile.TemporaryDirectory() as scratch:
        # Stages share jaxstream's compiled programs, and a stage that is stopped leaves no scratch files.
        environment = {"JAX_COMPILATION_CACHE_DIR": str(cache_home() / "compiled"), **os.environ, "TMPDIR": scratch}
        start = results.tell()
        print(f"## {name}\n", file=results, flush=True)
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=results)
        try:
            status = process.wait(60 * minutes)
            outcome = f"failed with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            outcome = f"was stopped at its limit of {minutes:g} minutes"
        finally:
            _kill(process)
        print(f"\nThe {name} stage {outcome}, after {time.monotonic() - began:.0f} s.\n", file=results)
    print((out / "results.md").read_bytes()[start:].decode(), end="", flush=True)
    return outcome == "passed"


def _kill(process: subprocess.Popen) -> None:
    if process.poll() is None:
        parent = psutil.Process(process.pid)
        for one in (*parent.children(recursive=True), parent):
            with contextlib.suppress(psutil.NoSuchProcess):
                if "resource_tracker" not in " ".join(one.cmdline()):  # it frees shared memory, and then ends
                    one.kill()
        process.wait()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark stages", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"), help="default: runs/benchmark")
    parser.add_argument("--minutes", type=float, default=8, help="the limit of each stage (default: 8)")
    parser.add_argument("--shape", help="the model, in place of each stage's own choice")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.names if name not in STAGES]:
        parser.error(f"there is no stage called {unknown[0]}; choose from {', '.join(STAGES)}")
    if not 0 < options.minutes < 1e6:
        parser.error("--minutes must be above 0")

    def command() -> bool:
        out, passed = options.out.absolute(), []
        out.mkdir(parents=True, exist_ok=True)
        for name in options.names or STAGES:
            console.say(f"Starting the {name} stage")
            measurements = out / f"{name}.json"
            measurements.unlink(missing_ok=True)
            arguments = [*STAGES[name].split(), "--json", str(measurements)]
            arguments += ["--shape", options.shape] if options.shape else []
            passed.append(run_stage(name, [sys.executable, "-m", "tools.benchmark", *arguments], out, options.minutes))
        return not all(passed)

    cli.run(lambda: int(command()))
