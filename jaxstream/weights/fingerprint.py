"""Tells one set of weights from another, whichever files hold them.

A fingerprint starts with the version of its rule, and a stored one is checked by the rule that wrote it.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence

import numpy as np
import xxhash

from jaxstream.model.weight_names import WeightNames
from jaxstream.weights.names import to_files
from jaxstream.weights.tensors import LazyTensor

VERSION = 2

_SAMPLED_VALUES = 2**16
_FEWEST_ROWS = 8


def fingerprint(
    tensors: Mapping[str, LazyTensor], known: Mapping[LazyTensor, Sequence[str]], names: WeightNames
) -> str:
    """Covers every layer of every tensor, under its name in transformers, so our own names may change.

    `known` holds each layer's digest for the tensors that need not be read for it.
    """
    entries: list[str] = []
    for name, tensor in tensors.items():
        layers = to_files({name: tensor}, names)
        digests = known.get(tensor) or map(digest_of, layers.values())
        entries += map("{}={}".format, layers, digests)
    return f"{VERSION}:{xxhash.xxh3_64_hexdigest(' '.join(sorted(entries)).encode())}"


def digest_of(tensor: LazyTensor) -> str:
    """Reads a small tensor whole, and evenly spaced rows of a large one. Its values count, and not their type."""
    rows = max(_FEWEST_ROWS, _SAMPLED_VALUES // math.prod(tensor.shape[1:]))
    sample = tensor.read((slice(None, None, math.ceil(tensor.shape[0] / rows)),) if tensor.shape else ())
    return xxhash.xxh3_64_hexdigest(str(list(tensor.shape)).encode() + sample.astype("<f4").tobytes())


def is_current(stored: str) -> bool:
    return stored.startswith(f"{VERSION}:")


def version_1(tensors: Mapping[str, LazyTensor]) -> str:
    """Has no prefix, and reads the first values of each tensor's first layer, under our names of that time."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        corner = tensor.read((0,) * (len(tensor.shape) - 1) + (slice(256),))
        digest.update(f"{name}{tensor.shape}".encode() + corner.astype(np.float32).tobytes())
    return digest.hexdigest()[:16]
