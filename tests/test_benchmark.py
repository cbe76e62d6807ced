import json
import subprocess
import sys

import pytest

from jaxstream.errors import UserError
from tools.benchmark.__main__ import main
from tools.benchmark.results import Result, check_agreement
from tools.benchmark.sides import ROOT, SIDES, Measurement
from tools.benchmark.workload import Workload


def test_every_side_runs_and_their_losses_agree(tmp_path):
    pytest.importorskip("torch")
    options = "--shape tiny --resolution 36 --frames 6 --examples-per-step 2 --steps 2 --workers 0 --no-compile"
    command = [sys.executable, "-m", "tools.benchmark", *options.split(), "--json", tmp_path / "out.json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(f"| {side.title} | 36p |" in done.stdout for side in SIDES.values())
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [(result["side"], result["measured"]["frames"]) for result in results] == [(name, 24) for name in SIDES]


def result(side, loss, supply=None):
    measured = Measurement(losses=(2, loss, 9 * loss), frames=100, seconds=1, warm_at=0, peak_bytes=0)
    return Result(side=side, height=720, measured=measured, startup_seconds=0, operations=0, supply=supply, padding=0)


def test_sides_that_disagree_are_refused():
    check_agreement(result("jaxstream", 1), result("tuned", 1.00001), "float32")
    with pytest.raises(UserError, match="different losses"):
        check_agreement(result("jaxstream", 1), result("tuned", 1.001), "float32")


def test_a_side_is_no_faster_than_its_decoders():
    assert [result("tuned", 1, supply).rate for supply in (None, 500, 60)] == [100, 100, 60]


def test_the_timed_examples_span_the_recipes_lengths():
    sizes = {"frames": 88, "examples_per_step": 8, "warmup_steps": 1, "steps": 4, "workers": 14}
    lengths = Workload(shape="7b", codec="h264", fps=2, **sizes).lengths()
    timed = lengths[8:40]
    assert (timed.min(), timed.mean(), timed.max()) == (36, 88, 140)
    assert list(lengths[40:72]) == list(timed)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--sides", "tuned-cached"], "needs tuned"),
        (["training", "--steps", "0"], "above 0"),
        (["--resolution", "361"], "even sides"),
        (["decoding", "absent.mp4"], "absent.mp4"),
        (["workload"], "no benchmark called"),
    ],
)
def test_bad_options(argv, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(argv)
    assert message in capsys.readouterr().err + str(stop.value)
