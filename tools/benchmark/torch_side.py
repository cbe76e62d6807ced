"""PyTorch's sides of the training benchmark, fed by a DataLoader.

The recipe checkpoints every layer, makes all logits, projects every patch and decodes with OpenCV. The tuned
side does none of that, compiles its layers, fuses AdamW, borrows jaxstream's decoder, and caches features.
For the other families both sides run the whole model of transformers, tower included, so neither has a cache.
"""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader, Dataset

from jaxstream.config import Config
from jaxstream.data.example import Clip
from jaxstream.data.geometry import FrameGeometry
from jaxstream.data.video import read_clip
from jaxstream.recipes import load_config
from tools.benchmark.decoding import opencv_frames
from tools.benchmark.processes import peak_host_bytes
from tools.benchmark.sides import Measurement, Task
from tools.reference.model import TorchExample, TorchModel
from tools.reference.stock import StockModel
from tools.reference.trainer import Trainer, as_example, planned_examples
from tools.reference.tuned import TunedModel


@dataclass
class Clips(Dataset):
    """Gives each clip's cached features, or else its uint8 frames."""

    clips: Sequence[Clip]
    geometry: FrameGeometry
    decode: Callable[..., Iterator[np.ndarray]]
    cache: Path | None

    def __len__(self) -> int:
        return len(self.clips)

    def entry(self, number: int) -> Path | None:
        return self.cache and self.cache / f"{self.clips[number].name}.pt"

    def __getitem__(self, number: int) -> Tensor:
        if (entry := self.entry(number)) and entry.exists():
            return torch.load(entry)
        cv2.setNumThreads(1)
        clip, geometry = self.clips[number], self.geometry
        return torch.from_numpy(
            np.stack(list(self.decode(clip, geometry.size_for(clip.aspect), resize=geometry.resize)))
        )


def _model(task: Task, config: Config, device: str) -> Any:
    kind = StockModel if task.base.is_stock else TorchModel if task.side == "recipe" else TunedModel
    model = task.base.torch_model(kind, config.model, config.seed, device)
    if task.side != "recipe":
        model.speed_up(compiled=task.compiled)
    else:
        model.model.gradient_checkpointing_enable({"use_reentrant": False})
        model.model.disable_input_require_grads()
    return model


def measure(task: Task) -> Measurement:
    config, device = load_config(*task.arguments), task.machine.torch_device
    on_gpu = device == "cuda"
    tuned, width = task.side != "recipe", config.examples_per_step
    conversations, template = planned_examples(config)
    model = _model(task, config, device)
    trainer = Trainer(model, config, len(conversations) // width, fused=tuned)
    cache = config.cache.dir if tuned and not task.base.is_stock else None
    if cache:
        cache.mkdir(parents=True, exist_ok=True)
    clips = Clips(
        [conversation.clip for conversation in conversations if conversation.clip],
        template.geometry,
        read_clip if tuned else opencv_frames,
        cache,
    )
    # A spawned process would spawn its own workers too, where a PyTorch script forks them.
    start = {"multiprocessing_context": "fork"} if config.loader.workers else {}
    loader = DataLoader(clips, batch_size=None, num_workers=config.loader.workers, pin_memory=on_gpu, **start)
    writer, writes = ThreadPoolExecutor(1), list[Future]()

    def examples() -> Iterator[tuple[TorchExample, Tensor]]:
        for number, loaded in enumerate(loader):
            features = loaded.to(device, non_blocking=True)
            if loaded.dtype == torch.uint8:
                features = model.features(features)
                if entry := clips.entry(number):
                    writes.append(writer.submit(_store, features, entry))
            yield as_example(conversations[number], template, device), features

    stream, losses = examples(), list[Tensor]()

    def run(steps: int) -> float:
        began = time.perf_counter()
        losses.extend(trainer.step(itertools.islice(stream, width))[0] for _ in range(steps))
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - began

    run(task.warmup_steps)
    warm_at, graphs = time.time(), counters["stats"]["unique_graphs"]
    seconds = run(task.last_step - task.warmup_steps)
    for write in writes:
        write.result()
    return Measurement(
        losses=tuple(loss.item() for loss in losses),
        frames=sum(clip.count for clip in clips.clips[task.warmup_steps * width : task.last_step * width]),
        seconds=seconds,
        warm_at=warm_at,
        peak_bytes=torch.cuda.max_memory_allocated() if on_gpu else peak_host_bytes(),
        late_compilations=counters["stats"]["unique_graphs"] - graphs,
    )


def _store(features: Tensor, entry: Path) -> None:
    torch.save(features.cpu(), entry)
