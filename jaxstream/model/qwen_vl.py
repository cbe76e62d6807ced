"""What Qwen2.5-VL and Qwen3-VL share: frame sizes, the tower's parts, the merger, the markup and the exported config.

A frame is laid out as a still image. The makers' video layout joins two frames in each patch, so a stream would have
to wait for the second before it could score the first.
"""

import itertools
import math
from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from pydantic import PositiveFloat, PositiveInt

from jaxstream.data.chat_template import ChatML
from jaxstream.data.geometry import FrameGeometry, Size
from jaxstream.data.video.transforms import bicubic
from jaxstream.errors import UserError
from jaxstream.model.attention import Kernel, attention
from jaxstream.model.layers import Linear, matmul, parameter
from jaxstream.model.rope import Rope
from jaxstream.model.spec import FrameCosts, HubConfig, ModelSpec, TransformerSpec, require

EPS = 1e-6
MERGED = 4
"""Each 2 × 2 block of patches becomes one of the decoder's tokens."""
BICUBIC = 3
"""This is Pillow's number for the filter, which is how a processor's config names it."""

_ASPECTS = ((1, 1), (4, 3), (16, 9), (12, 5), (4, 1))
"""The tower is compiled only for these aspect ratios, wide or tall, and only for those that it meets."""

_SCORE_CODE = '''
def resize(rgb):
    """Stretches a frame to the size whose aspect ratio is nearest to its own."""
    aspect = rgb.shape[1] / rgb.shape[0]
    size = min(SETTINGS["sizes"], key=lambda size: abs(np.log(size[0] / size[1] / aspect)))
    return np.asarray(Image.fromarray(rgb).resize(size, Image.Resampling.BICUBIC))


def final_states(model, ids, frames):
    """Runs the stock model, with each frame as a still image. An image fills both time steps of its patches."""
    patch, patches, grids = model.config.vision_config.patch_size, [], []
    for pixels in frames:
        rows, columns = pixels.shape[1] // patch, pixels.shape[2] // patch
        blocks = pixels.reshape(3, rows // 2, 2, patch, columns // 2, 2, patch).permute(1, 4, 2, 5, 0, 3, 6)
        patches.append(torch.stack([blocks, blocks], dim=5).reshape(rows * columns, -1))
        grids.append((1, rows, columns))
    return model(
        input_ids=ids.masked_fill(ids == FRAME, model.config.image_token_id),
        mm_token_type_ids=(ids == FRAME).int(),
        pixel_values=torch.cat(patches),
        image_grid_thw=ids.new_tensor(grids),
    ).last_hidden_state
'''


class QwenVlTemplate(ChatML):
    before_pixels = ("<|vision_start|>",)
    after_pixels = ("<|vision_end|>",)
    stream_role = "user"


class QwenTowerSpec(TransformerSpec):
    patch_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_heads: PositiveInt
    num_layers: PositiveInt
    rope_theta: PositiveFloat = 10_000.0

    activation: ClassVar[str]
    mlp_matmuls: ClassVar[int]

    @classmethod
    def from_config(cls, config: HubConfig, origin: object) -> Self:
        rope = config.get("rope_parameters") or {}
        require(rope, origin, rope_type=("axial", "default"))
        sizes = {"spatial_merge_size": (2,), "temporal_patch_size": (2,), "in_channels": (3,), "in_chans": (3,)}
        require(config, origin, hidden_act=(cls.activation,), **sizes)
        spec = cls.from_keys(config, origin, rope_theta=rope.get("rope_theta", 10_000.0))
        if spec.hidden_size % (4 * spec.num_heads):
            raise UserError(f"{origin}: the tower's hidden_size should be a multiple of 4 × num_heads")
        return spec

    def to_config(self) -> dict[str, Any]:
        is_usual = self.rope_theta == 10_000
        rope = {} if is_usual else {"rope_parameters": {"rope_type": "axial", "rope_theta": self.rope_theta}}
        return self.to_keys() | rope

    def grid(self, size: Size) -> tuple[int, int]:
        """Gives the rows and columns of patches."""
        return size[1] // self.patch_size, size[0] // self.patch_size

    def attended_pairs(self, size: Size) -> int:
        """Counts the pairs of a query and a key, over all layers."""
        return self.num_layers * math.prod(self.grid(size)) ** 2


def patch_places(rows: int, columns: int) -> np.ndarray:
    """Gives each patch's [row, column], in the order of their 2 × 2 blocks, and then of their places within a block."""
    places = np.indices((rows, columns)).reshape(2, rows // 2, 2, columns // 2, 2)
    return places.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


def tower_rope(spec: QwenTowerSpec, places: np.ndarray) -> Rope:
    """Half of the frequencies follow a patch's row, and the same ones again follow its column."""
    count = spec.hidden_size // spec.num_heads // 4
    frequencies = np.tile(spec.rope_theta ** -(np.arange(count) / count), 2)
    return Rope.of(frequencies, np.repeat([0, 1], count), jnp.asarray(places)[None])


class StillPatchEmbedding(nnx.Module):
    """The convolution over two frames, for a frame that stands in for both."""

    def __init__(self, spec: QwenTowerSpec, mean: Sequence[float], deviation: Sequence[float], *, bias: bool) -> None:
        self.patch_size, self.mean, self.deviation = spec.patch_size, tuple(mean), tuple(deviation)
        self.weight = parameter(spec.hidden_size, 3, 2, spec.patch_size, spec.patch_size)
        self.bias = parameter(spec.hidden_size) if bias else None

    def __call__(self, frames: jax.Array, places: np.ndarray) -> jax.Array:
        """Takes uint8 [frames, height, width, 3] to [frames, patches, hidden_size], in the order of `places`."""
        (count, height, width, _), patch, weight = frames.shape, self.patch_size, self.weight[...]
        patches = frames.reshape(count, height // patch, patch, width // patch, patch, 3).swapaxes(2, 3)
        patches = patches[:, places[:, 0], places[:, 1]].astype(jnp.float32)
        pixels = (patches / 255 - np.array(self.mean, np.float32)) / np.array(self.deviation, np.float32)
        pixels = jnp.moveaxis(pixels, -1, 2).reshape(count, len(places), -1).astype(weight.dtype)
        x = matmul(pixels, weight.sum(axis=2).reshape(len(weight), -1))
        return x if self.bias is None else x + self.bias[...]


class TowerAttention(nnx.Module):
    def __init__(self, spec: QwenTowerSpec) -> None:
        self.num_heads = spec.num_heads
        self.qkv = Linear(spec.hidden_size, 3 * spec.hidden_size, bias=True, stack=(spec.num_layers,))
        self.proj = Linear(spec.hidden_size, spec.hidden_size, bias=True, stack=(spec.num_layers,))

    def __call__(self, x: jax.Array, rope: Rope, kernel: Kernel, windows: Sequence[int] = ()) -> jax.Array:
        """Each patch attends within its run of patches, whose lengths `windows` lists, or else within its frame.

        Neighbouring windows of one length go through the kernel as the rows of a batch, so no mask is needed.
        """
        q, k, v = (y.reshape(*x.shape[:2], self.num_heads, -1) for y in jnp.split(self.qkv(x), 3, axis=-1))
        q, k = rope(q).astype(v.dtype), rope(k).astype(v.dtype)
        attended, start = [], 0
        for length, same in itertools.groupby(windows or [x.shape[1]]):
            stop = start + length * len(list(same))
            rows = (y[:, start:stop].reshape(-1, length, *y.shape[2:]) for y in (q, k, v))
            attended.append(attention(*rows, causal=False, kernel=kernel).reshape(len(x), stop - start, -1))
            start = stop
        return self.proj(jnp.concatenate(attended, axis=1))


def as_features(states: Sequence[jax.Array], tokens: int) -> jax.Array:
    """Joins each block's patches in each of some [frames, patches, hidden_size] states, and pads to `tokens` blocks."""
    joined = jnp.concatenate([x.reshape(len(x), -1, MERGED * x.shape[-1]) for x in states], axis=-1)
    return jnp.pad(joined, ((0, 0), (0, tokens - joined.shape[1]), (0, 0)))


class Merger(nnx.Module):
    """A norm and a two-layer MLP over a block's joined patches. A narrower norm takes the patches one by one."""

    def __init__(self, spec: "QwenVl", norm: Any) -> None:
        joined = MERGED * spec.tower.hidden_size
        self.norm = norm
        self.linear_fc1 = Linear(joined, joined, bias=True)
        self.linear_fc2 = Linear(joined, spec.decoder.hidden_size, bias=True)

    def __call__(self, features: jax.Array) -> jax.Array:
        parts = features.reshape(*features.shape[:-1], -1, self.norm.weight.shape[0])
        hidden = self.linear_fc1(self.norm(parts).reshape(features.shape))
        return self.linear_fc2(jax.nn.gelu(hidden, approximate=False))


class QwenVl(ModelSpec):
    tower: QwenTowerSpec
    tokens_per_frame: PositiveInt = 64
    """A frame takes as many tokens as fit in this budget at its aspect ratio."""

    options: ClassVar = ("tokens_per_frame",)
    config_tokens: ClassVar = {
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    }
    architecture: ClassVar[str]
    score_code: ClassVar = _SCORE_CODE

    @property
    @abstractmethod
    def mergers(self) -> int:
        """This many of the tower's states are projected, each by a merger of its own."""

    @property
    def geometry(self) -> FrameGeometry:
        """These are the sizes that transformers gives a larger picture when `max_pixels` is the budget."""
        side, budget = 2 * self.tower.patch_size, self.tokens_per_frame
        wide = [
            (math.isqrt(budget * width // height), math.isqrt(budget * height // width)) for width, height in _ASPECTS
        ]
        grids = dict.fromkeys([*wide, *(grid[::-1] for grid in wide)])
        sizes = tuple((side * columns, side * rows) for columns, rows in grids)
        tokens = max(map(math.prod, grids))
        return FrameGeometry(sizes, tokens, (tokens, self.mergers * MERGED * self.tower.hidden_size), bicubic, side)

    def costs_at(self, size: Size) -> FrameCosts:
        tower, hidden_size = self.tower, self.tower.hidden_size
        patches, joined = math.prod(tower.grid(size)), MERGED * hidden_size
        in_layer = 4 * hidden_size + tower.mlp_matmuls * tower.intermediate_size
        in_matmuls = 2 * patches * hidden_size * (3 * tower.patch_size**2 + tower.num_layers * in_layer)
        return FrameCosts(
            patches=patches,
            tower_flops=in_matmuls + 4 * hidden_size * tower.attended_pairs(size),
            tower_activations=patches * (in_layer + (2 + self.mergers) * hidden_size),
            projector_flops=6 * self.mergers * patches * hidden_size * (joined + self.decoder.hidden_size),
            projector_activations=3 * self.mergers * patches * hidden_size,
            deepstack=self.mergers - 1,
        )

    def to_config(self, original: HubConfig, unused: Collection[str]) -> dict[str, Any]:
        model_type = next(iter(self.model_types))
        return {
            "model_type": model_type,
            "architectures": [self.architecture],
            "text_config": self.decoder.to_config() | {"model_type": f"{model_type}_text"},
            "vision_config": self.tower.to_config() | {"out_hidden_size": self.decoder.hidden_size},
            "tie_word_embeddings": self.decoder.tied,
        }

    def processor_files(self) -> dict[str, HubConfig]:
        """The image processor gets this model's budget of pixels. transformers picks the video processor's class."""
        (mean, deviation), area = self.normalization, self.geometry.token_side**2
        pixels = {"patch_size": self.tower.patch_size, "image_mean": mean, "image_std": deviation}
        pixels |= {"processor_class": self.architecture.replace("ForConditionalGeneration", "Processor")}
        size = {"shortest_edge": 4 * area, "longest_edge": self.tokens_per_frame * area}
        return {
            "preprocessor_config.json": {"image_processor_type": "Qwen2VLImageProcessor", **pixels, "size": size},
            "video_preprocessor_config.json": pixels,
        }

    @property
    def stock_difference(self) -> str:
        return (
            "Given a video, the stock processor and `forward` compute other states than this model was run with: they "
            "join two frames in each patch, and choose their own frame rate and size. This model takes each frame as "
            f"a still image of at most {self.geometry.tokens} tokens, for which the stock `forward` is exact."
        )
