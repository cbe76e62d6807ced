"""The steps and towers of Qwen2.5-VL-7B and Qwen3-VL-8B, compiled for absent H100s and lowered for TPUs."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxstream.inference import steps
from jaxstream.model.network import encode_frames, tower_weights
from jaxstream.training import dry_run
from jaxstream.training.objective import step_flops
from tests import full_size
from tests.full_size import BF16, planner
from tests.test_compiled import like, needs_cudnn, on_one_card, placed
from tests.test_full_size import traced_step
from tools.hlo import Program

for_h100 = pytest.mark.skipif(not dry_run.has_cuda_plugin(), reason="needs the cuda or cuda13 extra")


@pytest.fixture(scope="module", params=["qwen2.5-vl-7b", "qwen3-vl-8b"])
def job(request, tmp_path_factory):
    return full_size.job(tmp_path_factory.mktemp("qwen"), recipe=request.param[:-3], shape=request.param)


@for_h100
@pytest.mark.parametrize("count", [1, 8])
def test_the_step_fits_as_estimated_and_does_the_needed_matmuls(job, count):
    needs_cudnn()
    # A GPU unrolls by default, which takes a minute to compile, so only one case of the four does so here.
    (layout, *_), program = placed(job, count, unroll=(job.source.spec.family, count) == ("qwen3_vl", 1))
    spec, bucket = job.source.spec, job.buckets[-1]
    assert layout[:2] == ((count, 1, 1), "named") and bucket.frames == 128
    assert sum(planner(job, "h100", count).estimate(*layout[:2])) == pytest.approx(sum(layout.memory), rel=0.1)

    size, decoder = job.template.size_of(job.examples[0].clip), spec.decoder
    needed = step_flops(spec, job.config.model.train, np.array([[bucket.tokens, bucket.frames, bucket.text]]))[0]
    needed -= bucket.frames * (spec.costs.projector_flops - spec.costs_at(size).projector_flops)  # its padding
    needed -= decoder.num_layers * 7 * bucket.tokens**2 * decoder.num_heads * decoder.head_dim  # cuDNN's
    print(f"{bucket.tokens} tokens need {needed / 1e12:.1f} TFLOP in matmuls")
    assert program.matmul_flops == pytest.approx(needed, rel=0.05)
    assert sum(kernel.runs for kernel in program.of_kind("attention")) == 2 * decoder.num_layers


@for_h100
def test_the_tower_does_the_needed_matmuls_with_fused_attention(job):
    needs_cudnn()
    spec, (width, height) = job.source.spec, job.template.size_of(job.examples[0].clip)
    weights, frames = tower_weights(spec, BF16, on_one_card(), "gpu"), like(24, height, width, 3, dtype=jnp.uint8)
    program = Program(steps.encode.lower(spec, "cudnn", weights, frames).compile().as_text())
    needed = spec.costs_at((width, height)).tower_flops
    in_attention = 4 * spec.tower.hidden_size * spec.tower.attended_pairs((width, height))
    print(f"\n{spec.family}: {program.matmul_flops / 24e9:.1f} GFLOP a frame, of {(needed - in_attention) / 1e9:.1f}")
    assert program.matmul_flops / 24 == pytest.approx(needed - in_attention, rel=0.05)
    # A 12 × 20 grid has windows of 64, 32 and 16 patches, in 28 of Qwen2.5-VL's layers.
    assert len(program.of_kind("attention")) == {"qwen2_5_vl": 4 + 3 * 28, "qwen3_vl": 27}[spec.family]


def test_the_step_and_the_tower_lower_for_tpu(job):
    step = traced_step(job, "splash", job.buckets[-1], mesh=(1, 4, 2)).lower(lowering_platforms=("tpu",)).as_text()
    assert set(re.findall(r'kernel_name = "splash_mha_(\w+?)_', step)) - {"dq"} == {"dkv", "fwd"}
    spec, (width, height) = job.source.spec, job.source.spec.geometry.size_for(9 / 16)
    tower = jax.jit(functools.partial(encode_frames, spec, "splash"))
    traced = tower.trace(tower_weights(spec, BF16, None, "tpu"), jax.ShapeDtypeStruct((8, height, width, 3), jnp.uint8))
    assert "splash_mha_fwd" in traced.lower(lowering_platforms=("tpu",)).as_text()
