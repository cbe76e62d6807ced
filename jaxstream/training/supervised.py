"""The supervised objective: its loss over a micro-batch, what it logs, and its validation."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxstream import console, runtime, sharding
from jaxstream.config import HeadKind, LossSettings, ModelSettings
from jaxstream.data.example import Example, Message
from jaxstream.data.plan import NO_EXAMPLE, Bucket
from jaxstream.data.video import read_clip
from jaxstream.data.video.container import VideoError
from jaxstream.errors import UserError
from jaxstream.evaluation.calibration import Scored, fit_score_weights, identities
from jaxstream.evaluation.metrics.frames import frame_metric_names, frame_metrics
from jaxstream.inference import plots
from jaxstream.model.layers import Weights, bind
from jaxstream.model.network import StreamingModel
from jaxstream.training.batches import Batch, BatchSource
from jaxstream.training.dispatch import Dispatcher, Outcome
from jaxstream.training.job import Job
from jaxstream.training.loss import TERMS, LossInputs, weighted_terms
from jaxstream.training.objective import Objective, Summary, means
from jaxstream.training.step import Arrays, Execution, hidden_states, next_token_log_probabilities

_CONTROL = "_shuffled_queries"
_THUMBNAIL_SIZE = 96


class SupervisedObjective(Objective):
    def __init__(self, job: Job) -> None:
        self._job = job
        heads = dict(job.source.spec.heads)
        self._terms = weighted_terms(_suited(job.config.loss, heads), heads)
        self.largest = job.buckets[-1]
        self.metric_names = ["loss", *(f"loss_{name}" for name in self._terms), *frame_metric_names(list(heads))]

        examples = range(len(job.corpus.train))
        labelled = {name for name in (*heads, "text") if any(self._has(number, name) for number in examples)}
        taught = [term for term, _ in self._terms.values() if not term.labels or labelled & set(term.labels)]
        if not taught:
            raise UserError("the data has no labels for any of the loss terms that have a weight")
        self.trained_heads = {
            head
            for term in taught
            for head in term.heads or ([] if term.labels else heads.keys() - ModelSettings().heads.keys())
            if head in labelled or head not in term.labels
        }

    def _has(self, number: int, label: str) -> bool:
        if label == "text":
            return bool(self._job.sizes[number, 2])
        labels = self._job.examples[number].labels
        return label in labels and not np.isnan(labels[label]).all()

    def _empty_rows(self, bucket: Bucket, rows: int) -> dict[str, Any]:
        heads = dict(self._job.source.spec.heads)
        return {
            "tokens": np.zeros((rows, bucket.tokens), np.int32),
            "frame_ends": np.zeros((rows, bucket.frames), np.int32),
            "text_positions": np.zeros((rows, bucket.text), np.int32),
            "learned": np.zeros((rows, bucket.text), bool),
            "labels": {name: np.full((rows, bucket.frames), np.nan, np.float32) for name in heads},
            "weight": np.zeros(rows, np.float32),
            "identity": np.zeros((rows, 2), np.uint32),  # The step and the example seed dropout.
        }

    def batch(self, loaded: Batch, step: int, mesh: Mesh) -> Batch:
        arrays = self._empty_rows(loaded.bucket, len(loaded.local_examples))
        for place, number in enumerate(loaded.local_examples):
            if number == NO_EXAMPLE:
                continue
            example = self._job.examples[number]
            encoded = self._job.template.encode(example)
            for name, values in encoded._asdict().items():
                arrays[name][place, : len(values)] = values
            for name in example.labels.keys() & arrays["labels"].keys():
                arrays["labels"][name][place, : len(example.labels[name])] = example.labels[name]
            arrays["learned"][place, : len(encoded.text_positions)] = True
            arrays["weight"][place], arrays["identity"][place] = 1, (step, number)
        return loaded.with_rows(arrays, mesh)

    def loss(
        self, weights: Weights, batch: Arrays, execution: Execution, *, training: bool = True
    ) -> tuple[jax.Array, Arrays]:
        config = self._job.config
        model = bind(StreamingModel(self._job.source.spec), weights)
        keys = jax.vmap(functools.partial(_dropout_key, config.seed))(batch["identity"]) if training else None
        wanted = jnp.concatenate([batch["frame_ends"], batch["text_positions"]], axis=1)
        hidden = hidden_states(model, execution, batch["tokens"], batch.get("features"), wanted, keys)
        at_frames, at_text = jnp.split(hidden, [batch["frame_ends"].shape[1]], axis=1)
        values = model.head_values(jax.lax.stop_gradient(at_frames) if config.model.detach_heads else at_frames)
        examples = LossInputs(
            values=values,
            scores=model.scores(values),
            labels={name: jnp.nan_to_num(labels) for name, labels in batch["labels"].items()},
            labelled={name: ~jnp.isnan(labels) for name, labels in batch["labels"].items()},
            token_losses=-next_token_log_probabilities(
                model, execution, at_text, batch["tokens"], batch["text_positions"]
            ),
            learned=batch["learned"],
        )
        terms = {name: jax.vmap(functools.partial(self._term, name))(examples) for name in self._terms}
        total = jnp.stack([weight * terms[name] for name, (_, weight) in self._terms.items()]).sum(axis=0)
        return total, {"terms": terms} if training else {"terms": terms, "scores": examples.scores}

    def _term(self, name: str, example: LossInputs) -> jax.Array:
        settings = self._job.config.loss
        try:
            return jnp.asarray(self._terms[name][0].function(example, settings), jnp.float32).reshape(())
        except Exception as error:
            if name not in settings.functions:
                raise
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            raise UserError(f"loss term {settings.functions[name]} did not give one number: {cause}") from None

    def start(self, source: BatchSource, execution: Execution, weights: Weights) -> None:
        def evaluate(weights: Weights, batch: Arrays) -> Arrays:
            losses, report = self.loss(weights, batch, execution, training=False)
            return report | {"loss": losses, "weight": batch["weight"]}

        jitted = jax.jit(evaluate, out_shardings=sharding.replicated(execution.mesh))
        self._source, self._mesh = source, execution.mesh
        buckets = source.validations.used_buckets()
        self._evaluate = self.compile_each(functools.partial(jitted.lower, weights), buckets, execution)

    def batches(self, step: int, weights: Weights) -> Iterator[Batch]:
        return (self.batch(loaded, step, self._mesh) for loaded in self._source.training(step))

    def summarize(self, outcomes: Sequence[Outcome]) -> Summary:
        weighted = means(
            (f"loss_{name}", weight * report["terms"][name])
            for _, report in outcomes
            for name, (_, weight) in self._terms.items()
        )
        by_dataset = means(pair for x in outcomes for pair in self._by_dataset(x.number, self._own_terms(x)))
        return Summary(weighted | by_dataset | self._work(self._job.sizes[[x.number for x in outcomes]]))

    def _own_terms(self, outcome: Outcome) -> dict[str, float]:
        """Gives the unweighted terms that an example has labels for."""
        return {
            f"loss_{name}": outcome.report["terms"][name]
            for name, (term, _) in self._terms.items()
            if not term.labels or any(self._has(outcome.number, label) for label in term.labels)
        }

    def validate(self, step: int, weights: Weights, dispatcher: Dispatcher) -> Summary:
        batches = (self.batch(loaded, step, self._mesh) for loaded in self._source.validation(step))
        total = len(self._source.validations.of(0))
        shown = console.progress(batches, total=total, desc="Validating", leave=False, delay=2)
        outcomes = dispatcher.fetch((self._evaluate[x.bucket](weights, x.arrays), x.examples) for x in shown)

        values: list[tuple[str, Any]] = []
        scores = {}
        for outcome in sorted(outcomes, key=lambda outcome: outcome.number):
            example, frames = self._job.examples[outcome.number], self._job.sizes[outcome.number, 1]
            curves = {name: x[:frames] for name, x in outcome.report["scores"].items() if name in self.trained_heads}
            metrics = frame_metrics(curves, example.labels)
            if self._job.is_control(outcome.number):
                values += [(name + _CONTROL, value) for name, value in metrics.items() if name.startswith("relevance")]
                continue
            scores[outcome.number] = curves
            metrics |= {"loss": outcome.report["loss"]} | self._own_terms(outcome)
            values += [*metrics.items(), *self._by_dataset(outcome.number, metrics)]
        pictures = validation_pictures(self._job, scores) if runtime.is_first_host() else {}
        return Summary(means(values), pictures, fit=self._fit(scores))

    def _fit(self, scores: Mapping[int, Mapping[str, np.ndarray]]) -> dict[str, Any] | None:
        scored, videos = [], set()
        for number, curves in scores.items():
            example = self._job.examples[number]
            if example.clip and "relevance" in curves and "relevance" in example.labels:
                scored.append(Scored(example.clip.path, curves, example.labels["relevance"]))
                videos.add((example.clip.name, Path(example.clip.path)))
        settings = fit_score_weights(scored)
        return {"settings": settings, "videos": identities(videos)} if settings else None


def _suited(settings: LossSettings, heads: Mapping[str, HeadKind]) -> LossSettings:
    """With `loss.auto`, MMDuet's heads get MMDuet's loss, and a term whose head is absent is left out."""
    if not settings.auto:
        return settings
    if heads.get("relevance") == "softmax" and settings.weights == LossSettings().weights:
        return settings.replace(weights={"text": 1.0, "joint": 1.0})
    lacking = {name for name, term in TERMS.items() if not set(term.heads) <= set(heads)}
    return settings.replace(weights=settings.weights | dict.fromkeys(lacking, 0.0))


def _dropout_key(seed: int, identity: jax.Array) -> jax.Array:
    key = jax.random.key(seed, impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(key, identity[0]), identity[1])


def validation_pictures(job: Job, scores: Mapping[int, Mapping[str, np.ndarray]]) -> dict[str, bytes]:
    """Draws PNGs of different videos, from each data set in turn. `scores` is keyed by example number."""
    turn, places = Counter[str](), {}
    for number, curves in scores.items():
        example = job.examples[number]
        if example.clip and curves and (key := (example.dataset, example.clip.name)) not in places:
            turn[example.dataset] += 1
            places[key] = turn[example.dataset], number
    pictures = {}
    for _, number in sorted(places.values())[: job.config.validation.pictures]:
        example = job.examples[number]
        try:
            pictures[f"{example.dataset}/{example.id}"] = _picture(example, scores[number])
        except VideoError as error:
            console.say(f"No picture of {example.id}: {error}")
    return pictures


def _picture(example: Example, scores: Mapping[str, np.ndarray]) -> bytes:
    clip = example.clip
    assert clip is not None
    thumbnails = list(read_clip(clip, _THUMBNAIL_SIZE, (clip.first + plots.thumbnail_places(clip.count)).tolist()))
    asked = next((turn.text for turn in example.turns if isinstance(turn, Message)), "")
    # A head that this kind of example does not train would only clutter its picture.
    shown = {name: x for name, x in scores.items() if name.replace("uncertainty", "relevance") in example.labels}
    times = np.array(clip.indices) / float(clip.fps)
    return plots.score_picture(f"{clip.name}: {asked}", times, shown or scores, thumbnails, example.labels)
