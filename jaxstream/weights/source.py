"""A model's files, opened but not yet read, and the way from them to devices."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxstream.config import Target, Usage
from jaxstream.data.chat_template import ChatTemplate
from jaxstream.data.tokenizer import Tokenizer
from jaxstream.model.spec import ModelSpec
from jaxstream.model.weight_names import part_of
from jaxstream.weights import fingerprint
from jaxstream.weights.description import Description, Origin
from jaxstream.weights.tensors import LazyTensor


@dataclass(frozen=True)
class ModelSource:
    spec: ModelSpec
    tensors: Mapping[str, LazyTensor]
    """By our parameter names. A base made of separate parts has no projector yet."""
    tokenizer: Tokenizer
    usage: Usage = field(default_factory=Usage)
    unused: Mapping[str, LazyTensor] = field(default_factory=dict)
    """What video does not need, such as `image_newline`, by its name in the transformers layout."""
    origin: Origin = field(default_factory=Origin)
    companions: Path | None = None
    """The folder with the base's own config and processor files."""
    history: Path | None = None
    """The folder that may have the trainer_state.json of these weights."""
    additions: tuple[Path, ...] = ()
    """The folders of the adapters and runs that lie on the base."""
    digests: Mapping[LazyTensor, Sequence[str]] = field(default_factory=dict)
    """What the fingerprint would read from each layer of some tensors, where their folder has that stored."""
    checkpoint: Path | None = None
    """The folder of the run's checkpoint that these weights end with."""

    @property
    def has_projector(self) -> bool:
        return any(part_of(name) == "projector" for name in self.tensors)

    def chat_template(self, system: str | None = None) -> ChatTemplate:
        return self.spec.template(
            self.tokenizer, self.usage.system if system is None else system, self.spec.geometry.tokens
        )

    def description(self, kind: Target) -> Description:
        return Description(kind=kind, spec=self.spec, usage=self.usage, origin=self.origin)

    def cast(self, dtype: str) -> "ModelSource":
        def each(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
            wanted = jax.numpy.dtype(dtype)
            return {name: x if x.dtype.kind == "i" else x.cast(wanted) for name, x in tensors.items()}

        return replace(self, tensors=each(self.tensors), unused=each(self.unused))

    def fingerprint(self) -> str:
        return fingerprint.fingerprint(self.tensors, self.digests, self.spec.stored_names)

    def has_fingerprint(self, stored: str) -> bool:
        """Checks a stored fingerprint by the rule that it was written with."""
        return stored == (self.fingerprint() if fingerprint.is_current(stored) else fingerprint.version_1(self.tensors))

    def load(self, wanted: Mapping[str, Any], progress: Callable[[list], Iterable] = iter) -> dict[str, Any]:
        """Puts each wanted tensor on its devices. A host reads only its own shards, one tensor at a time.

        A tensor is described by a `jax.ShapeDtypeStruct`, or by a tuple of them to get an array for each layer.
        """
        return {name: place(self.tensors[name], wanted[name]) for name in progress(list(wanted))}


def place(tensor: LazyTensor, like: Any) -> Any:
    if isinstance(like, tuple):
        return tuple(place(tensor.layer(index), layer) for index, layer in enumerate(like))

    def shard(index: tuple[slice, ...] | None) -> np.ndarray:
        # A copy, since a CPU device would otherwise keep pointing into the mapped file.
        return np.require(tensor.read(index or ()), like.dtype, ("C", "O"))

    return jax.make_array_from_callback(like.shape, like.sharding, shard, like.dtype).block_until_ready()
