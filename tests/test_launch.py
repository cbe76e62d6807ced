import os
import re
import subprocess
from pathlib import Path

import jax
import pytest

from jaxstream import runtime
from jaxstream.config import Cluster
from jaxstream.errors import UserError
from jaxstream.inference.loading import LoadedModel
from jaxstream.recipes import load_config
from jaxstream.train import train
from jaxstream.watch import watch

SCRIPT = Path(__file__).parents[1] / "tools" / "train.sbatch"


@pytest.mark.parametrize(
    ("srun", "status", "requeued"),
    [("exit 0", 0, False), ("exit 1", 1, False), ("exit 143", 143, True), ("kill -TERM $PPID; exit 143", 143, False)],
)
def test_the_sbatch_file_requeues_only_at_the_time_limit(tmp_path, srun, status, requeued):
    for name, ending in (("srun", srun), ("scontrol", "")):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"\n{ending}\n')
        (tmp_path / name).chmod(0o755)
    slurm = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "2"}
    done = subprocess.run(["bash", SCRIPT, "aha", "seed=1"], env=slurm, capture_output=True, text=True)
    assert "jaxstream.train aha seed=1 cluster.launcher=slurm" in done.stdout
    assert (done.returncode, "scontrol requeue 7" in done.stdout) == (status, requeued)


def test_the_sbatch_file_asks_for_a_gpu_for_each_example_and_for_memory():
    asked = dict(re.findall(r"^#SBATCH --([\w-]+)=(.*)$", SCRIPT.read_text(), re.MULTILINE))
    assert int(asked["nodes"]) * int(asked["gpus-per-node"]) == load_config("aha").examples_per_step
    assert re.fullmatch(r"\d+G", asked["mem"])


BUCKET = "gs://my-data/clips"


@pytest.mark.parametrize(
    "command",
    [
        lambda _: train(f"run_dir={BUCKET}"),
        lambda _: train(f"{BUCKET}/recipe.yaml"),
        lambda given: train(*given, f"data={BUCKET}/sheet.csv"),
        lambda given: train(*given, f"validation.data={BUCKET}/list.json"),
        lambda given: train(*given, f"model.base={BUCKET}"),
        lambda given: train(*given, f"cache.dir={BUCKET}"),
        lambda _: watch("a-model", f"{BUCKET}/a.mp4", "a goal"),
        lambda _: LoadedModel.load(BUCKET),
    ],
)
def test_a_bucket_path_is_answered_with_how_to_mount_it(command, small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError) as refusal:
        command([*small, "run_dir=run"])
    assert str(refusal.value).count("`gcsfuse --implicit-dirs my-data /mnt/my-data`") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("tasks", "visible", "gpus"), [("2", "4,5,6", [0, 1, 2]), ("6", "4,5,6", None), ("6", "5", [0])]
)
def test_a_slurm_task_takes_the_gpus_that_are_its_alone(monkeypatch, tasks, visible, gpus):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    slurm = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NUM_TASKS": tasks}
    for name, value in (slurm | {"CUDA_VISIBLE_DEVICES": visible}).items():
        monkeypatch.setenv(name, value)
    runtime.start(Cluster())
    assert not calls  # being inside a Slurm job starts nothing by itself
    runtime.start(Cluster(launcher="slurm"))
    assert (calls[0]["local_device_ids"], calls[0]["cluster_detection_method"]) == (gpus, "slurm")


def test_the_users_flags_win(monkeypatch):
    jax.devices()  # so that these flags reach no backend
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    runtime.start()
    assert os.environ["XLA_FLAGS"].split() == [
        "--xla_gpu_enable_latency_hiding_scheduler=true",
        "--xla_gpu_shard_autotuning=false",
        "--xla_gpu_dot_merger_threshold_mb=0",
        "--xla_gpu_enable_triton_gemm=true",
    ]
    assert os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.5"
