"""A PyTorch training run over the examples of a jaxstream config, in the order of its plan."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor

from jaxstream.config import Config
from jaxstream.data.chat_template import ChatTemplate
from jaxstream.data.example import Example
from jaxstream.training.job import prepare
from tools.reference.loss import example_loss
from tools.reference.model import TorchExample, TorchModel


def planned_examples(config: Config) -> tuple[list[Example], ChatTemplate]:
    """Every step's examples, one after another, and what turns them into tokens."""
    job = prepare(config, Path(), weights=False)
    return [job.examples[index] for index in job.plan.order.ravel()], job.template


def as_example(conversation: Example, template: ChatTemplate, device: str = "cpu") -> TorchExample:
    encoded = template.encode(conversation)
    return TorchExample.of(encoded.tokens, encoded.frame_ends, encoded.text_positions, conversation.labels, device)


@torch.no_grad()
def set_trained(model: TorchModel, values: Mapping[str, np.ndarray]) -> None:
    """Overwrites trained parameters, given by their names in the lmms-lab layout."""
    trained = model.trained()
    for name, value in values.items():
        trained[name].copy_(torch.tensor(value))


class Trainer:
    """AdamW, the schedule and clipping, as transformers' Trainer applies them."""

    def __init__(self, model: TorchModel, config: Config, steps: int, *, fused: bool = False) -> None:
        self.model, self._config = model.train(), config
        settings, trained = config.optimizer, model.trained()
        self._parameters = list(trained.values())
        groups = [
            {"params": [p for p in self._parameters if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in self._parameters if p.ndim == 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(groups, settings.learning_rate, fused=fused or None)
        warmup = math.ceil(settings.warmup_share * steps)
        self._schedule = transformers.get_scheduler(settings.schedule, self._optimizer, warmup, steps)

    def autocast(self) -> torch.autocast:
        """Matmuls run in the precision of the frozen weights."""
        tower = self.model.tower
        return torch.autocast(tower.device.type, torch.bfloat16, enabled=tower.dtype == torch.bfloat16)

    def step(self, examples: Iterable[tuple[TorchExample, Tensor | None]]) -> tuple[Tensor, Tensor]:
        """One update from examples and their features. The loss and gradient norm stay on the device."""
        shares = []
        for example, features in examples:
            with self.autocast():
                outputs = self.model(example, features)
            share = example_loss(outputs, example, self._config.loss) / self._config.examples_per_step
            share.backward()
            shares.append(share.detach())
        # A head that no example has labels for has a gradient of 0. AdamW would skip one that has none.
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._config.optimizer.clip_norm)
        self._optimizer.step()
        self._schedule.step()
        self._optimizer.zero_grad()
        return torch.stack(shares).sum(), norm
