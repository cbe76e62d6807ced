"""Runs of a few seconds, on a few small videos, in this process or as the command."""

import io
import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import filelock
import numpy as np
import pytest
from filelock._soft import encode_marker
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.util.tensor_util import make_ndarray

from jaxstream import files, lease, recipes
from jaxstream.data.video.write import write_video
from jaxstream.demo.random_model import SHAPES, write_random_base
from jaxstream.files import write_json
from jaxstream.weights import checkpoints, orbax

VIDEOS = 12
SYSTEM = "Watch it all, carefully."  # long enough to put every example in one bucket, which compiles once


def write_inputs(folder):
    """A base, and 36 examples with many labels, one label and none. Returns the settings that train on them."""
    random = np.random.default_rng(0)
    grounding, captions, questions = [], {}, []
    for number in range(VIDEOS):
        name, seconds = f"{number}.mp4", (1, 4, 6)[number % 3]
        write_video(folder / "videos" / name, random.integers(0, 256, (2 * seconds, 24, 32, 3), np.uint8), 2)
        grounding.append({"video_uid": name, "query": f"thing {number}", "timestamps": [[0, seconds / 2 + 1]]})
        captions[name] = {"0": [{"text": f"caption {number}", "time": seconds, "timespan": [0, seconds]}]}
        questions.append(
            {
                "video_uid": name,
                "video_start_time": 0,
                "conversation": [{"role": "user", "content": "what?", "time": 1}],
            }
        )
    entries = []
    for name, kind, annotations in (
        ("grounding", "GroundingStreamDataset", grounding),
        ("captions", "DenseVideoCaptioningStreamDataset", captions),
        ("questions", "MAGQAStreamDataset", questions),
    ):
        write_json(folder / f"{name}.json", annotations)
        paths = {"video_root": str(folder / "videos"), "anno_file": str(folder / f"{name}.json")}
        entries.append({"name": name, "dataset_cls": kind, "frame_fps": 1, **paths})
    write_json(folder / "data.json", entries)
    write_random_base(folder / "base", SHAPES["tiny"], ["thing caption what?"] * 2)
    return [
        "aha",
        f"data={folder / 'data.json'}",
        f"model.base={folder / 'base'}",
        "model.lora.dropout=0.3",
        "optimizer.learning_rate=1e-2",
        f"prompts.system={SYSTEM}",
        "prompts.instructions=[Narrate.]",
        'prompts.query_wordings=["{query}"]',
        "loader.workers=0",
        "cache.gigabytes=0",
        "steps=6",
    ]


def released_code(folder):
    """Unpacks release 0.1.0 from the repository's history. Returns the environment in which Python imports it."""
    command = [
        "git",
        "-C",
        Path(__file__).parents[1],
        "archive",
        "841f816",
        "jaxstream",
        "configs",
        "docs",
        "README.md",
    ]
    if not shutil.which("git") or (archive := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip("this checkout has no history with release 0.1.0")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as unpacked:
        unpacked.extractall(folder, filter="data")
    return os.environ | {"PYTHONPATH": str(folder), "JAX_NUM_CPU_DEVICES": "1"}


def config(settings, *more):
    return recipes.load_config(*settings, *more)


def launch(settings, log, devices=1):
    """The command, in a process group of its own, writing to the file `log`."""
    with log.open("w") as file:
        return subprocess.Popen(
            [sys.executable, "-m", "jaxstream.train", *settings],
            env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)},
            stdout=file,
            stderr=file,
            start_new_session=True,
        )


def lease_elsewhere(folder):
    """Writes the lease of process 1 on the host `elsewhere`, as filelock does."""
    owner = filelock.OwnerRecord(1, "elsewhere", "lease", token="0" * 32, lease_duration=lease.LEASE_SECONDS)
    files.write_text(folder / lease.LEASE_FILE, encode_marker(owner).decode())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def launch_hosts(settings, log, second=()):
    """Two processes of two devices, which meet on the loopback interface. `second` are that one's own settings."""
    common = [*settings, f"cluster.coordinator=127.0.0.1:{free_port()}", "cluster.processes=2"]
    return [
        launch([*common, f"cluster.process_id={number}", *own], log.with_suffix(f".{number}"), devices=2)
        for number, own in enumerate([(), second])
    ]


def finish(*processes):
    try:
        return [process.wait(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()


def wait_until(condition, process):
    """Returns whether the condition came true while the process ran."""
    deadline = time.monotonic() + 400
    while not condition():
        assert time.monotonic() < deadline
        if process.poll() is not None:
            return False
        time.sleep(0.002)
    return True


def history(run_dir, key="loss"):
    entries = json.loads((run_dir / "trainer_state.json").read_text())["log_history"]
    return [(entry["step"], entry[key]) for entry in entries if key in entry]


def events(run_dir):
    """(step, value) for everything that TensorBoard's own reader shows, after it has purged what a resume replaced."""
    reader = EventAccumulator(str(run_dir / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    found = ((tag, event) for tag in reader.Tags()["tensors"] for event in reader.Tensors(tag))
    return [(event.step, Summary.Value(tag=tag, tensor=event.tensor_proto)) for tag, event in found]


def curve(run_dir, tag):
    return [(step, make_ndarray(value.tensor).item()) for step, value in events(run_dir) if value.tag == tag]


def last_arrays(run_dir):
    """The last checkpoint's weights and moments."""
    folder = checkpoints.folder_of(run_dir, checkpoints.saved(run_dir)[-1].step) / checkpoints.ARRAYS
    return {
        f"{branch}/{name}": tensor.read(())
        for branch in ("trained", "first_moments", "second_moments")
        for name, tensor in orbax.open_tensors(folder, branch).items()
    }


def assert_same_arrays(first, second):
    first, second = last_arrays(first), last_arrays(second)
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)
