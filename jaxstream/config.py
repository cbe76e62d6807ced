"""The settings of a run, typed and frozen. docs/settings.md explains each one."""

import functools
import math
import pkgutil
import reprlib
import runpy
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from jaxstream.errors import UserError, listing
from jaxstream.files import local_path


def _ascending(pair: tuple[Any, Any]) -> tuple[Any, Any]:
    if pair[0] > pair[1]:
        raise ValueError("give the lower end first")
    return pair


Ascending = AfterValidator(_ascending)
Folder = Annotated[Path, AfterValidator(local_path)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
Projection = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
Part = Literal["lora", "projector", "heads", "lm_head", "embeddings", "decoder"]
Pooling = Literal["bilinear", "average", "max"]
HeadKind = Literal["softmax", "sigmoid", "log_variance", "linear"]
AdapterNames = Literal["lmms", "transformers"]
Target = Literal["jaxstream", "hf", "peft"]
Layout = Literal["per-frame", "shared", "published"]
Precision = Literal["auto", "bfloat16", "float32"]
Data = Path | tuple[dict[str, Any], ...] | None

DEMO = "demo"
"""As `data` or `model.base`, this names the set of moving shapes, or the tiny model, that a run makes for itself."""

COUNTDOWN = "countdown"
"""As `data`, this names the number puzzles that a run makes for itself."""

SYSTEM_TEXT = (
    "A multimodal AI assistant is helping users with some activities. Below is their conversation, "
    "interleaved with the list of video frames received by the assistant."
)
"""The published Aha and MMDuet weights expect this system text."""


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def replace(self, **changes: Any) -> Self:
        """Gives a copy with these fields changed. The new values are not validated."""
        return self.model_copy(update=changes)


Checked = TypeVar("Checked", bound=Settings)


def validated(kind: type[Checked], values: object, origin: object, spelled: Callable[[str], str] = str) -> Checked:
    """Raises with every error in `values`, each under its key as the user would have `spelled` it."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            value = "" if problem["type"] == "missing" else f" is {reprlib.repr(problem['input'])}"
            problems.append(f"{spelled('.'.join(map(str, problem['loc'])))}{value}: {problem['msg']}")
        raise UserError(listing(f"{origin} is not valid:", problems)) from None


def exact(number: float) -> Fraction:
    """Returns the number as it was written: 0.1 is a tenth, not the float nearest to it."""
    return Fraction(*Decimal(str(number)).as_integer_ratio())


class Lora(Settings):
    rank: PositiveInt = 8
    alpha: PositiveFloat = 16
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.05
    targets: tuple[Projection, ...] = ("q_proj", "k_proj", "v_proj", "gate_proj")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class ModelSettings(Settings):
    base: str | None = "lmms-lab/llava-onevision-qwen2-7b-ov"
    tower: str | None = None
    adapter: str | None = None
    dtype: Precision = "auto"
    pooling: Literal["auto", Pooling] = "auto"
    pool_stride: PositiveInt = 4
    tokens_per_frame: Annotated[int, Field(ge=4, le=1024)] | None = None
    heads: dict[str, HeadKind | None] = Field(
        default={"informative": "softmax", "relevance": "sigmoid", "uncertainty": "log_variance"}
    )
    detach_heads: bool = False
    train: tuple[Part, ...] = ("lora", "projector", "lm_head", "heads")
    lora: Lora = Lora()


class LossSettings(Settings):
    weights: dict[str, NonNegativeFloat] = Field(
        default={"text": 0.2, "informative": 0.5, "relevance": 6.0, "smoothness": 0.05, "uncertainty": 0.3}
    )
    auto: bool = False
    functions: dict[str, str] = Field(default={})
    log_variance_range: Annotated[tuple[float, float], Ascending] = (-math.log(2 * math.pi), 2.0)
    spread_bonus: NonNegativeFloat = 0.0


class GrpoSettings(Settings):
    group: Annotated[int, Field(ge=2, le=256)] = 8
    temperature: PositiveFloat = 1.0
    clip: PositiveFloat = 0.2
    kl: NonNegativeFloat = 0.04
    max_reply_tokens: Annotated[int, Field(ge=1, le=2**15)] = 64
    max_replies: PositiveInt = 16
    rewards: dict[str, float] = Field(default={})
    functions: dict[str, str] = Field(default={})


class OptimizerSettings(Settings):
    learning_rate: NonNegativeFloat = 2e-5
    schedule: Literal["cosine", "linear"] = "cosine"
    warmup_share: UnitInterval = 0.05
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat = 1.0
    max_bad_steps: PositiveInt = 3


class Prompts(Settings):
    system: str = SYSTEM_TEXT
    instructions: tuple[str, ...] | None = None
    query_wordings: tuple[str, ...] | None = None


DEFAULT_WINDOW = 2048
"""Published weights have a window of this many tokens. A model trained here gets no more by default."""

AHA_SCORE = {"alpha": 0.7, "beta": 1.0, "epsilon": -2.9, "tau": 0.3}
"""These are the highlight score's weights in Aha's paper. They suit its published adapter, and no other weights."""


class Fitted(Settings):
    """The names of settings that were fitted together, and digests of the videos that they were fitted on."""

    settings: tuple[str, ...]
    videos: dict[str, str | None]


class Usage(Settings):
    """How a model is meant to watch a stream. It is stored with the model, as the defaults of `watch`."""

    fps: PositiveFloat = 2
    layout: Layout = "shared"
    system: str = SYSTEM_TEXT
    instruction: str | None = None
    """This asks for narration, if the model did not learn the built-in ways."""
    heads: tuple[str, ...] = ()
    """These heads were trained. The others give no score."""
    trigger: Literal["threshold", "total"] = "threshold"
    trigger_heads: tuple[str, ...] = ("informative",)
    threshold: float = 0.5
    reply_gap: NonNegativeFloat = 0
    keep_replies: bool = False
    window: PositiveInt = DEFAULT_WINDOW
    silent_heads: tuple[str, ...] = ()
    """These never learned from a context with replies. If replies are kept, they read a second one without."""
    silent_window: PositiveInt = DEFAULT_WINDOW
    """This is the window of that second context."""
    alpha: float = 0.0
    beta: float = 1.0
    epsilon: float = 0.0
    tau: float = 0.3
    """The highlight score is alpha·informative + beta·relevance − epsilon·max(0, uncertainty − tau)."""
    smoothing: NonNegativeInt = 0
    fitted: tuple[Fitted, ...] = ()

    @property
    def frame_rate(self) -> Fraction:
        return exact(self.fps)

    def without_replies(self) -> Self:
        """Turns replies off. One context then serves all heads, within the window that each was trained for."""
        window = min(self.window, self.silent_window) if self.silent_heads else self.window
        return self.replace(trigger_heads=(), silent_heads=(), window=window)

    def silent(self) -> Self:
        """Returns the settings of the second context, which the `silent_heads` read."""
        return self.without_replies().replace(window=self.silent_window, keep_replies=False)

    def with_plain_score(self) -> Self:
        """Makes the score relevance alone, or informative for a model without that head."""
        alpha = float("informative" in self.heads and "relevance" not in self.heads)
        return self.model_copy(update=Usage(alpha=alpha).model_dump(include=set(AHA_SCORE)))

    def uncalibrated(self) -> Self:
        """Keeps what still holds once the weights have changed. A running total gets YouCook2's threshold."""
        threshold = 2 if self.trigger == "total" else 0.5
        return self.with_plain_score().replace(threshold=threshold, smoothing=0, fitted=())


class ValidationSettings(Settings):
    data: Data = None
    share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    max_examples: PositiveInt = 256
    every_steps: PositiveInt = 500
    at_start: bool = False
    shuffled_queries: bool = False
    pictures: NonNegativeInt = 4


class VideoSettings(Settings):
    """These hold for each data set that does not give its own `frame_fps` or `max_num_frames`."""

    fps: PositiveFloat | None = None
    max_frames: PositiveInt | None = None


class LoaderSettings(Settings):
    workers: NonNegativeInt | None = None
    group_by_length: bool = False
    max_missing_share: UnitInterval = 0.25
    max_failed_share: UnitInterval = 0.01
    timeout_seconds: PositiveFloat = 600


class CacheSettings(Settings):
    dir: Folder | None = None
    gigabytes: NonNegativeFloat = 20


class CheckpointSettings(Settings):
    every_minutes: PositiveFloat = 10
    every_steps: PositiveInt | None = None
    keep: PositiveInt = 2
    best: str | None = "loss"


class MeshSettings(Settings):
    data: PositiveInt | None = None
    fsdp: PositiveInt | None = None
    tensor: PositiveInt | None = None


class Cluster(Settings):
    launcher: Literal["slurm", "tpu"] | None = Field(
        default=None, description="finds the hosts, in place of the next three"
    )
    coordinator: str | None = Field(default=None, description="the first host's address, as HOST:PORT")
    processes: PositiveInt | None = Field(default=None, description="how many hosts there are")
    process_id: NonNegativeInt | None = Field(default=None, description="this host's number, from 0")


class Config(Settings):
    recipe: str = "default"
    run_dir: Folder = Path("runs/default")
    data: Data = None
    video: VideoSettings = VideoSettings()
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    epochs: PositiveInt = 1
    steps: PositiveInt | None = None
    examples_per_step: PositiveInt = 8
    examples_per_device: PositiveInt = 1
    recompute: Literal["auto", "named", "full"] = "auto"
    unroll: bool | None = None
    profile_steps: Annotated[tuple[PositiveInt, PositiveInt], Ascending] | None = None
    model: ModelSettings = ModelSettings()
    objective: Literal["supervised", "grpo"] = "supervised"
    loss: LossSettings = LossSettings()
    grpo: GrpoSettings = GrpoSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    prompts: Prompts = Prompts()
    validation: ValidationSettings = ValidationSettings()
    loader: LoaderSettings = LoaderSettings()
    cache: CacheSettings = CacheSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    mesh: MeshSettings = MeshSettings()
    cluster: Cluster = Cluster()

    def rows_per_slot(self, slots: int) -> int:
        """Returns each data slot's part of a micro-batch: `examples_per_device`, if a step has enough examples."""
        return max(1, min(self.examples_per_device, self.examples_per_step // slots))

    def batch_rows(self, slots: int) -> int:
        return slots * self.rows_per_slot(slots)


@functools.cache
def load_function(reference: str, setting: str) -> Callable[..., Any]:
    """Loads a `module:function` or `path/to/file.py:function` that a config names.

    Only the user's own config reaches here. Nothing stored with a model names code to run.
    """
    place, _, name = reference.rpartition(":")
    try:
        function = runpy.run_path(place)[name] if place.endswith(".py") else pkgutil.resolve_name(reference)
    except (OSError, ImportError, AttributeError, KeyError, ValueError) as error:
        raise UserError(f"{setting}: cannot load {reference}: {type(error).__name__}: {error}") from None
    if not callable(function):
        raise UserError(f"{setting}: {reference} is not a function")
    return function
