"""A model that is opened but not yet read: its tensors, where it came from, and its fingerprint."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import numpy as np
import xxhash

from jaxstream.config import AdapterNames, Settings, Target, Usage
from jaxstream.data.chat_template import ChatTemplate
from jaxstream.data.tokenizer import Tokenizer
from jaxstream.model.backbones import StoredSpec
from jaxstream.model.rounding import dithered
from jaxstream.model.spec import ModelSpec
from jaxstream.model.weight_names import EMBEDDINGS, LAYERS, LM_HEAD, part_of
from jaxstream.weights import upgrade
from jaxstream.weights.formats import DESCRIPTION, StoredFile
from jaxstream.weights.tensors import LazyTensor, Tensors, to_files

_FINGERPRINT_VERSION = "2:"
_SAMPLED_VALUES = 2**16
_FEWEST_ROWS = 8


class Training(Settings):
    """This is what a model card says of the run that made the weights."""

    recipe: str
    step: int
    data: tuple[str, ...]
    settings: dict[str, Any]
    metrics: dict[str, float]


class Origin(Settings):
    """This says how a model differs from the Hugging Face base that it came from."""

    base: str = ""
    tower: str | None = None
    """Each is a hub id or an absolute path."""
    names: AdapterNames = "lmms"
    """An adapter for it uses these module names."""
    sample: tuple[float, ...] = ()
    """Unlike a hash, these few weights identify the base in another precision too."""
    changed: tuple[str, ...] = ()
    """The base lacks these parameters, or holds other values for them."""
    training: Training | None = None

    def with_changed(self, *names: str, **fields: Any) -> Self:
        return self.replace(changed=tuple(sorted({*self.changed, *names})), **fields)


class Description(StoredFile):
    """This holds what a folder of weights cannot say for itself."""

    FILE: ClassVar = DESCRIPTION
    format: int = 2
    kind: Target
    spec: StoredSpec
    usage: Usage
    origin: Origin
    parts: int = 0
    """This many Orbax folders hold the weights of a converted model."""
    digests: dict[str, str] = {}  # noqa: RUF012
    """The fingerprint uses these digests of a converted model's tensors, as sampling would read every chunk."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored = super().read(folder)
        if stored.format > 1:
            return stored
        if stored.origin.training:
            return stored.replace(usage=upgrade.trained_usage(stored.usage, stored.spec, folder))
        return stored.replace(usage=upgrade.published_usage(stored.usage))


@dataclass(frozen=True)
class ModelSource:
    spec: ModelSpec
    tensors: Tensors
    """These have our parameter names. A base made of separate parts has no projector yet."""
    tokenizer: Tokenizer
    usage: Usage = field(default_factory=Usage)
    unused: Tensors = field(default_factory=dict)
    """Video does not need these tensors. They have the names that exports give them."""
    origin: Origin = field(default_factory=Origin)
    base_folder: Path | None = None
    """This folder has the base's own config and processor files."""
    history: Path | None = None
    """This folder may have the trainer_state.json of these weights."""
    additions: tuple[Path, ...] = ()
    """These are the folders of the adapters and runs that lie on the base."""
    digests: dict[LazyTensor, list[str]] = field(default_factory=dict)
    """This caches a digest for each layer. Copies of a source share it, so no tensor is read twice."""
    checkpoint: Path | None = None
    """This is the folder of the run's checkpoint that these weights end with."""

    @property
    def has_projector(self) -> bool:
        return any(part_of(name) == "projector" for name in self.tensors)

    def chat_template(self, system: str | None = None) -> ChatTemplate:
        system = self.usage.system if system is None else system
        return self.spec.template(self.tokenizer, system, self.spec.geometry)

    def description(self, kind: Target) -> Description:
        return Description(kind=kind, spec=self.spec, usage=self.usage, origin=self.origin)

    def cast(self, dtype: str) -> Self:
        def cast_floats(tensors: Tensors) -> Tensors:
            return {name: x if x.dtype.kind == "i" else x.cast(jax.numpy.dtype(dtype)) for name, x in tensors.items()}

        return replace(self, tensors=cast_floats(self.tensors), unused=cast_floats(self.unused))

    def untied(self) -> Self:
        """Gives a tied model an `lm_head` of its own, which starts equal to the embeddings."""
        spec = self.spec.replace(decoder=self.spec.decoder.replace(tied=False))
        return replace(self, spec=spec, tensors={**self.tensors, LM_HEAD: self.tensors[EMBEDDINGS]})

    def with_vocab_size(self, rows: int) -> Self:
        """Cuts or grows the embeddings and `lm_head`."""
        tensors, now = dict(self.tensors), self.spec.decoder.vocab_size
        for name in {EMBEDDINGS, LM_HEAD} & tensors.keys() if rows != now else ():
            tensors[name] = tensors[name].first_rows(rows) if rows < now else tensors[name].with_mean_rows(rows)
        return replace(
            self, spec=self.spec.replace(decoder=self.spec.decoder.replace(vocab_size=rows)), tensors=tensors
        )

    def fingerprint(self) -> str:
        """Tells these weights from others, whichever files hold them.

        It covers every layer of every tensor, under its name in transformers, so our own names may change.
        """
        entries: list[str] = []
        for name, tensor in self.tensors.items():
            layers = to_files({name: tensor}, self.spec.stored_names)
            if tensor not in self.digests:
                self.digests[tensor] = [digest_of(layer) for layer in layers.values()]
            entries += [f"{key}={digest}" for key, digest in zip(layers, self.digests[tensor], strict=True)]
        return _FINGERPRINT_VERSION + xxhash.xxh3_64_hexdigest(" ".join(sorted(entries)).encode())

    def has_fingerprint(self, stored: str) -> bool:
        """Checks a stored fingerprint by the rule that it was written with."""
        is_current = stored.startswith(_FINGERPRINT_VERSION)
        return stored == (self.fingerprint() if is_current else upgrade.fingerprint(self.tensors))

    def load(self, wanted: Mapping[str, Any], progress: Callable[[list], Iterable] = iter) -> dict[str, Any]:
        """Puts each wanted tensor on its devices. A host reads only its own shards, one tensor at a time.

        A tensor is described by a `jax.ShapeDtypeStruct`, or by a tuple of them to get an array for each layer.
        """
        return {name: place(name, self.tensors[name], wanted[name]) for name in progress(list(wanted))}


def digest_of(tensor: LazyTensor) -> str:
    """Reads a small tensor whole, and evenly spaced rows of a large one. Its values count, and not their dtype."""
    rows = max(_FEWEST_ROWS, _SAMPLED_VALUES // math.prod(tensor.shape[1:]))
    sample = tensor.read((slice(None, None, math.ceil(tensor.shape[0] / rows)),) if tensor.shape else ())
    return xxhash.xxh3_64_hexdigest(str(list(tensor.shape)).encode() + sample.astype("<f4").tobytes())


def place(name: str, tensor: LazyTensor, like: Any) -> Any:
    if isinstance(like, tuple):
        return tuple(place(name, tensor.layer(index), layer) for index, layer in enumerate(like))
    if name.startswith(LAYERS) and name.endswith("_proj.weight"):  # A float32 export has LoRA merged into these.
        tensor = tensor.map(functools.partial(dithered, dtype=like.dtype))

    def shard(index: tuple[slice, ...] | None) -> np.ndarray:
        # This makes a copy, since a CPU device would otherwise keep pointing into the mapped file.
        return np.require(tensor.read(index or ()), like.dtype, ("C", "O"))

    return jax.make_array_from_callback(like.shape, like.sharding, shard, like.dtype).block_until_ready()
