"""The loss of one example, from the method's formulas, on its labelled positions alone."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from jaxstream.config import LossSettings
from tools.reference.model import Outputs, TorchExample


def probability(logits: Tensor) -> Tensor:
    return logits.softmax(-1)[:, 1] if logits.shape[-1] == 2 else logits[:, 0].sigmoid()


def loss_terms(outputs: Outputs, example: TorchExample, settings: LossSettings) -> dict[str, Tensor]:
    """Each term before its weight. One that the example has no labels for is left out."""
    terms = {}
    if len(example.text_positions):
        terms["text"] = F.cross_entropy(outputs.text_logits, example.tokens[example.text_positions + 1])
    classified = {
        head: F.cross_entropy(outputs.heads[head][frames], labels.long(), reduction="none")
        for head, (frames, labels) in example.labels.items()
        if outputs.heads[head].shape[-1] == 2
    }
    if classified:
        terms["joint"] = torch.cat(list(classified.values())).mean()
    if "informative" in classified:
        terms["informative"] = classified["informative"].mean()
    if "relevance" not in example.labels:
        return terms
    frames, y = example.labels["relevance"]
    r = probability(outputs.heads["relevance"][frames])
    terms["relevance"] = F.smooth_l1_loss(r, y, beta=1.0)
    if len(frames) > 1:
        terms["smoothness"] = (r[1:] - r[:-1]).square().mean()
    if "uncertainty" in outputs.heads:
        s = outputs.heads["uncertainty"][frames, 0].clamp(*settings.log_variance_range)
        nll = (y - r).square() / (2 * s.exp() + 1e-6) + 0.5 * torch.log(2 * math.pi * s.exp())
        spread = s.std() if len(frames) > 1 else 0
        terms["uncertainty"] = F.relu(nll.mean() - settings.spread_bonus * spread)
    return terms


def example_loss(outputs: Outputs, example: TorchExample, settings: LossSettings) -> Tensor:
    weights = dict(settings.weights)
    weights["smoothness"] = weights.get("smoothness", 0) * weights.get("relevance", 0)
    terms = loss_terms(outputs, example, settings)
    weighted = [weights[name] * term for name, term in terms.items() if weights.get(name)]
    # An example without labels still needs a loss that `backward` accepts.
    return torch.stack(weighted).sum() if weighted else 0 * outputs.hidden[0, 0].float()
