import json
import subprocess
import sys

import numpy as np
import psutil
import pytest
from jax.profiler import ProfileData

from jaxstream.errors import UserError
from tools.benchmark import precision, profile, stages
from tools.benchmark.__main__ import main
from tools.benchmark.processes import ROOT
from tools.benchmark.results import Result, check_agreement
from tools.benchmark.sides import SIDES, Measurement
from tools.benchmark.workload import DEFAULTS, Workload


def test_every_side_runs_and_their_losses_agree(tmp_path):
    pytest.importorskip("torch")
    options = "--shape tiny --resolution 36 --frames 6 --examples-per-step 2 --steps 2 --workers 0 --no-compile"
    command = [sys.executable, "-m", "tools.benchmark", *options.split(), "--json", tmp_path / "out.json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(f"| {side.title} | 36p |" in done.stdout for side in SIDES.values())
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [(result["side"], result["measured"]["frames"]) for result in results] == [(name, 24) for name in SIDES]


@pytest.mark.parametrize(
    ("options", "line"),
    [
        (
            "training --resolution 36 --frames 3 --steps 1 --workers 0 --sides jaxstream recipe",
            "| PyTorch recipe | 36p |",
        ),
        ("watch --frames 6 --long-frames 0", "with a reply to every eighth"),
    ],
)
def test_qwen3_vl_agrees_with_transformers_in_its_stages(options, line):
    pytest.importorskip("torch")
    command = [sys.executable, "-m", "tools.benchmark", *options.split(), "--shape", "qwen3-vl-tiny"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and line in done.stdout, done.stderr


def test_the_stages_write_their_tables_and_measurements(tmp_path):
    command = [sys.executable, "-m", "tools.benchmark", "stages", "precision", "profile", "--shape", "tiny"]
    done = subprocess.run([*command, "--out", tmp_path, "--minutes", "20"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout == (tmp_path / "results.md").read_text() and done.stdout.count("stage passed") == 2
    differences = json.loads((tmp_path / "precision.json").read_text())["differences"]
    assert differences.keys() == precision.CHECKS.keys() and differences["loss"] > 1e-6 < differences["file"]
    kernels = json.loads((tmp_path / "profile.json").read_text())["kernels"]
    assert len(kernels) > 10 == done.stdout.count("| `") and "jit__accumulate" in {one["program"] for one in kernels}


def test_a_stage_that_overruns_is_stopped_with_its_children_and_keeps_what_it_wrote(tmp_path):
    command = ["sh", "-c", "sleep 600 & echo child $!; wait"]
    assert not stages.run_stage("slow", command, tmp_path, minutes=0.03)
    assert not stages.run_stage("broken", ["sh", "-c", "exit 3"], tmp_path, minutes=5)
    text = (tmp_path / "results.md").read_text()
    assert "slow stage was stopped at its limit" in text and "broken stage failed with status 3" in text
    child = int(text.split("child ")[1].split()[0])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_difference_that_is_not_finite_fails():
    assert precision.difference(precision.CHECKS["loss"], [1.0, 2.2], [1.0, 2.0]) == pytest.approx(0.1)
    assert not precision.difference(precision.CHECKS["loss"], [1.0, None], [1.0, 2.0]) <= 1


def test_a_cards_kernels_are_summed_from_its_streams_alone():
    def event(name, milliseconds):
        program = "stats { metadata_id: 1 str_value: 'step' }"
        return f"events {{ metadata_id: {name} duration_ps: {milliseconds * 10**9} {program} }}"

    names = ["fusion_12", "fusion_7_1", "nvjet_tst_256x128_TNT"]
    text = f"""planes {{
        name: "/device:GPU:0"
        lines {{ id: 1 name: "Stream #13(Compute)" {event(1, 2)} {event(2, 3)} {event(3, 9)} }}
        lines {{ id: 2 name: "XLA Ops" {event(3, 9)} }}
        stat_metadata {{ key: 1 value {{ id: 1 name: "hlo_module" }} }}
        {" ".join(f"event_metadata {{ key: {n} value {{ id: {n} name: '{x}' }} }}" for n, x in enumerate(names, 1))}
    }}"""
    assert profile.costs(ProfileData.from_text_proto(text)) == [
        ("step", "nvjet_tst_256x128_TNT", 1, pytest.approx(0.009)),
        ("step", "fusion", 2, pytest.approx(0.005)),
    ]


def result(side, loss, supply=None):
    measured = Measurement(losses=(2, loss, 9 * loss), frames=100, seconds=1, warm_at=0, peak_bytes=0)
    return Result(side=side, height=720, measured=measured, startup_seconds=0, flops=0, supply=supply, padding=0)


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
    on_a_card = Workload(
        codec="h264", fps=2, workers=14, **{k: x for k, x in DEFAULTS["gpu"].items() if k != "resolution"}
    )
    warmup, timed, _ = np.split(on_a_card.lengths(), [8 * on_a_card.warmup_steps, 8 * on_a_card.last_step])
    assert set(warmup) == set(timed)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--sides", "tuned-cached"], "needs tuned"),
        (["training", "--steps", "0"], "above 0"),
        (["--resolution", "361"], "even sides"),
        (["decoding", "absent.mp4"], "absent.mp4"),
        (["stages", "fast"], "no stage called fast"),
        (["workload"], "no benchmark called"),
    ],
)
def test_bad_options(argv, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(argv)
    assert message in capsys.readouterr().err + str(stop.value)
