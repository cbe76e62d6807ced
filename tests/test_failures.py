"""The command as a process: killed, signalled, doubled, starved of disk, and spread over two hosts."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from subprocess import PIPE

import numpy as np
import psutil
import pytest

from jaxstream import lease
from jaxstream.errors import UserError
from jaxstream.files import write_json
from jaxstream.train import train
from jaxstream.weights import checkpoints
from tests import small_runs
from tests.small_runs import curve, finish, history, launch, launch_hosts, wait_until

KILLS = int(os.environ.get("JAXSTREAM_KILLS", 3))
STEPS = 12 * KILLS + 24


@pytest.fixture(scope="module")
def settings(small):
    validation = ["validation.share=0.2", "validation.every_steps=10", "validation.pictures=0"]
    return [*small, *validation, f"steps={STEPS}", "optimizer.learning_rate=1e-3", "checkpoint.every_steps=4"]


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert finish(launch([*settings, f"run_dir={folder}"], folder / "log")) == [0], (folder / "log").read_text()
    return folder


def saved_step(run_dir):
    markers = (run_dir / "checkpoints").glob(f"*/{checkpoints.MARKER}")
    return max((int(marker.parent.name[5:]) for marker in markers), default=0)


def assert_same_run(run_dir, unbroken):
    small_runs.assert_same_arrays(run_dir, unbroken)
    for key in ("loss", "tokens", "eval_loss"):
        assert history(run_dir, key) == history(unbroken, key)
    assert [step for step, _ in history(run_dir)] == list(range(1, STEPS + 1))
    for tag in ("train/loss", "validation/loss"):
        assert curve(run_dir, tag) == curve(unbroken, tag)


def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(settings, unbroken, tmp_path):
    run_dir, rng, during_a_save = tmp_path / "run", random.Random(0), 0
    command = [*settings, f"run_dir={run_dir}", f"cache.dir={tmp_path / 'cache'}", "cache.gigabytes=1"]
    for kill in range(KILLS):
        process, target = launch(command, tmp_path / "log"), saved_step(run_dir) + 4
        if kill % 2:
            target += 4
            wait_until(lambda step=target: saved_step(run_dir) >= step - 4, process)
            wait_until(checkpoints.folder_of(run_dir, target).exists, process)
            time.sleep(rng.uniform(0, 0.01))
        else:
            wait_until(lambda step=target: saved_step(run_dir) >= step, process)
            time.sleep(rng.uniform(0, 0.1))
        os.killpg(process.pid, signal.SIGKILL)
        assert finish(process) == [-signal.SIGKILL], (tmp_path / "log").read_text()
        during_a_save += any(
            not (folder / checkpoints.MARKER).exists() for folder in (run_dir / "checkpoints").iterdir()
        )
    assert during_a_save
    assert finish(launch(command, tmp_path / "log")) == [0], (tmp_path / "log").read_text()
    assert_same_run(run_dir, unbroken)


def workers_of(process):
    return [child for child in psutil.Process(process.pid).children() if "spawn_main" in " ".join(child.cmdline())]


def test_a_dead_worker_and_a_signal_to_the_whole_group_lose_nothing(settings, unbroken, tmp_path):
    run_dir, log = tmp_path / "run", tmp_path / "log"
    process = launch([*settings, f"run_dir={run_dir}", "loader.workers=1"], log)
    assert wait_until(lambda: saved_step(run_dir), process), log.read_text()
    sockets = psutil.Process(process.pid).net_connections("inet")
    (worker,) = workers_of(process)
    worker.kill()
    assert wait_until(lambda: saved_step(run_dir) >= 16, process), log.read_text()
    workers = workers_of(process)
    os.killpg(process.pid, signal.SIGINT)
    assert finish(process) == [130], log.read_text()
    assert f"stopped by SIGINT and saved at step {history(run_dir)[-1][0]}" in log.read_text()
    assert saved_step(run_dir) == history(run_dir)[-1][0]
    assert log.read_text().count("Starting the data workers again") == 1 and "Traceback" not in log.read_text()
    assert not sockets and not any(worker.is_running() for worker in workers)
    assert finish(launch([*settings, f"run_dir={run_dir}"], log)) == [0], log.read_text()
    assert_same_run(run_dir, unbroken)


def test_a_signal_during_validation_saves_and_the_validation_is_done_on_resume(small, tmp_path, monkeypatch):
    from jaxstream.training.batches import BatchSource

    command = [
        *small,
        "validation.share=0.2",
        "validation.every_steps=2",
        "validation.pictures=0",
        f"run_dir={tmp_path}",
    ]
    validation = BatchSource.validation
    with monkeypatch.context() as patch:
        patch.setattr(
            BatchSource, "validation", lambda *given: (signal.raise_signal(signal.SIGTERM), validation(*given))[1]
        )
        with pytest.raises(UserError, match="SIGTERM and saved at step 2"):
            train(*command)
    assert history(tmp_path, "eval_loss") == []
    train(*command)
    assert [step for step, _ in history(tmp_path, "eval_loss")] == [2, 4, 6]


def test_a_full_disk_stops_the_run_and_harms_no_checkpoint(settings, unbroken, tmp_path):
    run_dir, log = tmp_path / "run", tmp_path / "log"
    process = launch([*settings, f"run_dir={run_dir}"], log)
    assert wait_until(lambda: saved_step(run_dir), process), log.read_text()
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))  # less than a checkpoint
    assert finish(process) == [1], log.read_text()
    assert "could not be written" in log.read_text() and "Traceback" not in log.read_text()
    assert finish(launch([*settings, f"run_dir={run_dir}"], log)) == [0], log.read_text()
    assert_same_run(run_dir, unbroken)


def test_a_run_moves_from_eight_devices_to_two_hosts_to_one_device(settings, unbroken, tmp_path):
    run_dir, log = tmp_path / "run", tmp_path / "log"
    command = [*settings, f"run_dir={run_dir}"]
    process = launch([*command, "mesh.fsdp=4", "mesh.tensor=2"], log, devices=8)
    assert wait_until(lambda: saved_step(run_dir), process), log.read_text()
    process.terminate()
    assert finish(process) == [143], log.read_text()

    first = saved_step(run_dir)
    hosts = launch_hosts([*command, "mesh.fsdp=4"], log)
    assert wait_until(lambda: saved_step(run_dir) > first + 10, hosts[0]), log.with_suffix(".0").read_text()
    hosts[1].terminate()  # one host's signal stops both
    assert finish(*hosts) == [143, 143], log.with_suffix(".0").read_text()
    assert f"from step {first}" in log.with_suffix(".0").read_text()
    assert "Training" not in log.with_suffix(".1").read_text()

    second = saved_step(run_dir)
    hosts = launch_hosts([*command, "mesh.tensor=2"], log)
    assert wait_until(lambda: saved_step(run_dir) > second, hosts[0]), log.with_suffix(".0").read_text()
    hosts[1].kill()  # and a dead host does not leave the other waiting
    assert finish(*hosts)[0] != 0

    assert finish(launch(command, log)) == [0], log.read_text()
    assert history(run_dir, "tokens") == history(unbroken, "tokens")
    np.testing.assert_allclose(history(run_dir), history(unbroken), rtol=0, atol=1e-5)
    np.testing.assert_allclose(history(run_dir, "eval_loss"), history(unbroken, "eval_loss"), rtol=0, atol=1e-5)


def test_hosts_that_differ_are_stopped_before_the_first_step(small, tmp_path):
    hosts = launch_hosts([*small, f"run_dir={tmp_path / 'run'}"], tmp_path / "log", second=["seed=1"])
    assert finish(*hosts) == [1, 1] and "the hosts differ" in (tmp_path / "log.0").read_text()


def test_a_folder_that_the_hosts_do_not_share_is_refused_at_the_start(small, tmp_path):
    hosts = launch_hosts([*small, f"run_dir={tmp_path / 'a'}"], tmp_path / "log", second=[f"run_dir={tmp_path / 'b'}"])
    assert finish(*hosts) == [1, 1]
    for log in tmp_path.iterdir():  # neither leaves a folder
        assert "process 1 cannot see a file that process 0 wrote" in log.read_text()
        assert "Plan:" not in log.read_text() and "Traceback" not in log.read_text()


def test_a_folder_in_use_is_refused(small, tmp_path):
    with lease.Lease(tmp_path), pytest.raises(UserError, match=f"in use by process {os.getpid()}"):
        train(*small, f"run_dir={tmp_path}")
    assert not list(tmp_path.iterdir())


def test_another_hosts_run_is_refused_only_while_it_lives(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.2)
    monkeypatch.setattr(lease, "LEASE_SECONDS", 2.0)
    small_runs.lease_elsewhere(tmp_path)
    path, stopped = tmp_path / lease.LEASE_FILE, threading.Event()

    def beat():
        while not stopped.wait(0.1):
            os.utime(path)

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    with pytest.raises(UserError, match="process 1 on elsewhere"), lease.Lease(tmp_path):
        pass
    stopped.set()
    heart.join()
    with lease.Lease(tmp_path):
        assert "elsewhere" not in path.read_text()


def test_a_lease_whose_file_was_lost_is_taken_again(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.02)
    with lease.Lease(tmp_path) as held:
        (tmp_path / lease.LEASE_FILE).unlink()
        while not held._lock.compromise:
            time.sleep(0.01)
        held.check()
        with pytest.raises(UserError, match="in use by"), lease.Lease(tmp_path):
            pass


HOLDER = """
import pathlib, sys
from jaxstream.lease import Lease
with Lease(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""


@pytest.mark.parametrize("state", ["gone", "zombie", "cut off"])
def test_a_killed_run_on_this_host_makes_no_one_wait(tmp_path, state):
    write_json(tmp_path / "owner.json", {"host": "elsewhere", "pid": 1, "token": "of release 0.1.0"})
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], stdin=PIPE, stdout=PIPE) as holder:
        holder.stdout.readline()
        holder.send_signal(signal.SIGSTOP)  # A run that is only suspended keeps its folder.
        try:
            with pytest.raises(UserError, match=f"in use by process {holder.pid}"), lease.Lease(tmp_path):
                pass
        finally:
            holder.kill()
        os.waitid(os.P_PID, holder.pid, os.WEXITED | os.WNOWAIT)
        if state != "zombie":
            holder.wait()
        if state == "cut off":
            (tmp_path / lease.LEASE_FILE).write_bytes(b"")
        began = time.monotonic()
        with lease.Lease(tmp_path) as held:
            held.check()
            assert time.monotonic() - began < lease.LEASE_SECONDS / 4


def test_a_run_of_the_release_resumes_in_its_folder_and_shows_each_step_once(small, tmp_path, monkeypatch):
    command = [*small, "checkpoint.every_steps=2"]
    environment = small_runs.released_code(tmp_path / "code")
    subprocess.run([sys.executable, "-m", "jaxstream.train", *command], cwd=tmp_path, env=environment, check=True)
    monkeypatch.chdir(tmp_path)
    (run_dir,) = Path("runs").iterdir()
    assert checkpoints.saved(run_dir)[0].event_bytes
    before = curve(run_dir, "train/loss")
    for _ in range(2):  # The first resume follows the release's event file, and the second follows one of today's.
        shutil.rmtree(checkpoints.folder_of(run_dir, 6))
        with max((run_dir / "tensorboard").iterdir()).open("ab") as file:
            file.write(b"\x40\0\0")  # A kill can cut a record off.
        assert train(*command).folder == run_dir
        np.testing.assert_allclose(curve(run_dir, "train/loss"), before, rtol=1e-3)
        assert [value.tag for _, value in small_runs.events(run_dir)].count("config") == 1
