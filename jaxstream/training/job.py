"""All that is known of a run before it touches a device: its model, examples and plan, and its defaults for `watch`."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxstream import console, demo, recipes
from jaxstream.config import DEFAULT_WINDOW, Config, ModelSettings, Usage
from jaxstream.data.chat_template import ChatTemplate
from jaxstream.data.corpus import Corpus, load_corpus
from jaxstream.data.example import Example, Message, StreamTurn
from jaxstream.data.plan import Bucket, Plan, fit_buckets, make_plan
from jaxstream.data.validation import with_shuffled_queries
from jaxstream.errors import UserError, listing
from jaxstream.model.layers import Shape
from jaxstream.model.network import parameter_shapes
from jaxstream.model.weight_names import TOWER, part_of
from jaxstream.weights import hf, load
from jaxstream.weights.load import with_new_parts
from jaxstream.weights.runs import ModelRecord
from jaxstream.weights.source import ModelSource

MAX_TOKENS = 131_072
"""One example may have this many, since Qwen2's positions end here."""

_MEASURED_EXAMPLES = 500
_COVERED_FRACTION = 0.9
"""The window holds this fraction of a head's examples whole. A few longer ones do not train it for their length."""

_VALIDATION_BUCKETS = 2


@dataclass(frozen=True)
class Job:
    config: Config
    source: ModelSource
    """This is the model at step 0."""
    start: ModelSource
    """This is the base with its adapter, and with none of the parts that this run adds."""
    start_fingerprint: str
    whole: bool
    """This is `ModelRecord.whole`, which is false only in a run that began in format 1."""
    corpus: Corpus
    examples: list[Example]
    """The training examples come first, then the validation examples, and then their controls."""
    sizes: np.ndarray
    """Each example has a row with its counts of tokens, frames and learned tokens."""
    template: ChatTemplate
    plan: Plan
    buckets: tuple[Bucket, ...]
    validation_buckets: tuple[Bucket, ...]
    shapes: dict[str, Shape]

    @property
    def steps(self) -> int:
        return len(self.plan.order)

    @property
    def trained(self) -> list[str]:
        return [name for name in self.shapes if part_of(name) in self.config.model.train]

    @property
    def step_shapes(self) -> dict[str, Shape]:
        return {name: shape for name, shape in self.shapes.items() if not name.startswith(TOWER)}

    @property
    def held_out(self) -> np.ndarray:
        return np.arange(len(self.corpus.train), len(self.examples))

    def is_control(self, number: int) -> bool:
        return number >= len(self.corpus.train) + len(self.corpus.validation)

    def validates_after(self, step: int) -> bool:
        settings = self.config.validation
        due = settings.at_start if step == 0 else step % settings.every_steps == 0 or step == self.steps
        return due and bool(self.corpus.validation)


def prepare(
    config: Config,
    demo_folder: Path,
    pinned: Mapping[str, Any] | None = None,
    record: ModelRecord | None = None,
    *,
    weights: bool = True,
) -> Job:
    """Checks the data before the model, whose files may take long to download.

    A run that resumes gives its `pinned` videos, and the `record` of the model that it began with.
    """
    config = demo.expanded(config, demo_folder)
    corpus = _usable_corpus(config, pinned)
    settings = _without_spare_tower(load.resolve(config.model))
    config = config.replace(model=settings)
    whole = record is None or record.whole
    start = load.open_start(str(settings.base), settings.tower, settings.adapter, weights=weights, whole=whole)
    source = with_new_parts(start, settings, config.seed)
    if record:
        source = replace(source, spec=source.spec.with_options_of(record.spec))
    if len(source.spec.geometry.sizes) > 1 and not corpus.knows_stretch:
        corpus = _usable_corpus(config, pinned, need_stretch=True)

    controls = with_shuffled_queries(corpus.validation, config.seed) if config.validation.shuffled_queries else []
    examples, system = [*corpus.train, *corpus.validation, *controls], config.prompts.system
    # A trained model goes on seeing conversations as it learned them. A base did not in a run begun in format 1.
    if settings.adapter or (whole and (start.origin.training or start.usage.heads)):
        examples = [_with_layout(example, start.usage.layout == "per-frame") for example in examples]
        corpus = replace(corpus, train=examples[: len(corpus.train)])
        system = start.usage.system if system == Usage().system else system
    elif system == Usage().system:
        system = start.spec.template.default_system
    template = source.chat_template(record.usage.system if record else system)
    sizes = template.sizes(examples)
    training_sizes, validation_sizes = np.split(sizes, [len(corpus.train)])
    job = Job(
        config=config,
        source=source,
        start=start,
        start_fingerprint=start.fingerprint(),
        whole=whole,
        corpus=corpus,
        examples=examples,
        sizes=sizes,
        template=template,
        plan=make_plan(corpus.train, corpus.weights, training_sizes, config),
        buckets=fit_buckets(training_sizes),
        validation_buckets=fit_buckets(validation_sizes, _VALIDATION_BUCKETS),
        shapes=parameter_shapes(source.spec),
    )
    _check(job)
    pooled = ModelSettings(pooling=settings.pooling, pool_stride=settings.pool_stride) != ModelSettings()
    if pooled and "pooling" not in source.spec.options:
        console.say(f"{settings.base} does not pool its frames, so model.pooling and model.pool_stride are not used")
    if settings.adapter and not source.spec.heads and any(example.labels for example in corpus.train):
        console.say(f"{settings.adapter} has no heads, so the frames' labels go unused; model.heads can add some")
    return job


def _without_spare_tower(settings: ModelSettings) -> ModelSettings:
    """A recipe's tower is for its own text-only base. It gives way when `model.base` names a model that can see."""
    if settings.tower not in recipes.towers() or not load.has_tower(str(settings.base)):
        return settings
    console.say(f"{settings.base} has its own vision tower, so the recipe's {settings.tower} is not used")
    return settings.replace(tower=None)


def _usable_corpus(config: Config, pinned: Mapping[str, Any] | None, need_stretch: bool = False) -> Corpus:
    corpus = load_corpus(config, pinned, need_stretch=need_stretch)
    return _with_replies_to_reward(corpus) if config.objective == "grpo" else corpus


def _with_replies_to_reward(corpus: Corpus) -> Corpus:
    """A video example with no reply, such as a grounding one, would reward the policy for never speaking."""

    def usable(example: Example) -> bool:
        said = (turn for turn in example.turns if isinstance(turn, Message))
        return example.clip is None or any(turn.role == "assistant" and turn.learn for turn in said)

    cause = "it has no reply to reward"
    lost = [
        {"dataset": example.dataset, "example": example.id, "cause": cause}
        for example in (*corpus.train, *corpus.validation)
        if not usable(example)
    ]
    notes = [
        f"{name}: {count:,} examples left out, with no reply to reward"
        for name, count in Counter(x["dataset"] for x in lost).items()
    ]
    train, validation = (list(filter(usable, examples)) for examples in (corpus.train, corpus.validation))
    if not train:
        raise UserError(listing("GRPO needs examples with replies, or text-only prompts:", notes))
    return replace(
        corpus, train=train, validation=validation, left_out=corpus.left_out + lost, summary=(*corpus.summary, *notes)
    )


def _with_layout(example: Example, per_frame: bool) -> Example:
    turns = (StreamTurn(turn.frames, per_frame) if isinstance(turn, StreamTurn) else turn for turn in example.turns)
    return replace(example, turns=tuple(turns))


def _check(job: Job) -> None:
    spec, base = job.source.spec, job.config.model.base
    if spec.tower is None and job.sizes[:, 1].any():
        raise UserError(f"{base} cannot see the data's videos; set model.tower to a SigLIP model")
    if job.source.tokenizer.size > spec.decoder.vocab_size:
        raise UserError(f"{base}: the tokenizer has more tokens than the model's {spec.decoder.vocab_size:,}")
    if not job.trained:
        raise UserError("model.train names no part that this model has, so there is nothing to train")
    tokens, example = job.sizes[:, 0].max(), job.examples[job.sizes[:, 0].argmax()]

    def too_long(limit: str) -> str:
        key = job.corpus.max_frames_keys[example.dataset]
        return f"{example.dataset}: example {example.id} has {tokens:,} tokens, past {limit}; lower {key}"

    if tokens > MAX_TOKENS:
        raise UserError(too_long(f"the limit of {MAX_TOKENS:,}"))
    known = hf.base_setting(job.source, "max_position_embeddings")
    if isinstance(known, int) and spec.geometry.ticks(job.template.encode(example).tokens).sum() > known:
        console.say(too_long(f"the {known:,} positions that {base} was trained on"))


def usage_of(job: Job, trained_heads: set[str]) -> Usage:
    """The model watches as most of its training frames were laid out, and speaks no more often than its data."""
    start, rates, layouts, gaps = job.source.usage, Counter[float](), Counter[str](), []
    for example in job.corpus.train:
        fps, frame, replies = float(example.clip.fps) if example.clip else 0, 0, []
        for turn in example.turns if fps else ():
            if isinstance(turn, StreamTurn):
                frame += turn.frames
                rates[fps] += turn.frames
                layouts["per-frame" if turn.per_frame else "shared"] += turn.frames
            elif turn.role == "assistant":
                replies.append(frame / fps)
        gaps += [later - earlier for earlier, later in itertools.pairwise(replies)]
    heads = tuple(name for name, _ in job.source.spec.heads if name in {*trained_heads, *start.heads})
    rewarded = job.config.objective == "grpo"
    update: dict[str, Any] = {
        "system": job.template.system,
        "heads": heads,
        "trigger_heads": tuple(name for name in start.trigger_heads or ["informative"] if name in heads),
        # Relevance is never labelled after a reply, so a kept reply can be taken for a new query.
        "keep_replies": rewarded or "relevance" not in heads,
    }
    if instructions := job.config.prompts.instructions:
        update["instruction"] = instructions[0]
    if rates:
        update |= {"fps": rates.most_common(1)[0][0], "layout": layouts.most_common(1)[0][0]}
    if update["keep_replies"]:
        update["reply_gap"] = 0
    elif gaps:
        update["reply_gap"] = round(float(np.quantile(gaps, 0.05, method="lower")), 3)
    if rewarded:
        update |= {"trigger": "threshold", "trigger_heads": ("informative",) if rates else ()}
    has_silent_heads = rewarded and "relevance" in heads
    update["silent_heads"] = tuple(name for name in heads if has_silent_heads and name != "informative")

    # A head that this run does not train keeps the window that it had.
    windows = {name: start.silent_window if name in start.silent_heads else start.window for name in start.heads}
    windows |= _trained_windows(job, trained_heads)
    for key, is_silent in (("window", False), ("silent_window", True)):
        own = (tokens for name, tokens in windows.items() if (name in update["silent_heads"]) == is_silent)
        update[key] = min([DEFAULT_WINDOW, *own])
    return start.model_copy(update=update).uncalibrated()


def _trained_windows(job: Job, heads: Collection[str]) -> dict[str, int]:
    """A head with no labels of its own, such as uncertainty, learns from the examples of the others."""
    watched = [example for example in job.corpus.train if example.clip]
    labelled = {head: [example for example in watched if head in example.labels] for head in heads}
    windows = {head: _context_tokens(job.template, examples) for head, examples in labelled.items() if examples}
    return dict.fromkeys(heads, min(windows.values()) if windows else _context_tokens(job.template, watched)) | windows


def _context_tokens(template: ChatTemplate, examples: Sequence[Example]) -> int:
    """Counts the tokens from the first frame to the last. What comes before them is the sink."""
    some = examples[:: max(1, len(examples) // _MEASURED_EXAMPLES)]
    lengths = []
    for example in some:
        if (clip := example.clip) and len(ends := template.encode(example).frame_ends):
            first = template.stamp(float(clip.first / clip.fps)) + template.frame(template.size_of(clip))
            lengths.append(int(ends[-1] - ends[0]) + len(first))
    return int(np.quantile(lengths, _COVERED_FRACTION, method="higher")) if lengths else DEFAULT_WINDOW
