"""What XLA makes of the 7B programs for H100s that need not be here. `pytest -s` prints the counts."""

import functools
import math
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

from jaxstream import sharding
from jaxstream.hardware import GIB
from jaxstream.inference import steps
from jaxstream.model.attention import attention
from jaxstream.model.kv_cache import Cursor, KVCache, Slots
from jaxstream.model.layers import named_parameters
from jaxstream.model.network import StreamingModel, described, parameter_shapes, tower_weights
from jaxstream.training import dry_run
from jaxstream.training.objective import step_flops
from tests import full_size
from tests.full_size import BF16, planner
from tools.hlo import Program

pytestmark = pytest.mark.skipif(not dry_run.has_cuda_plugin(), reason="needs the cuda or cuda13 extra")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return full_size.job(tmp_path_factory.mktemp("7b"))


@functools.cache
def on_one_card():
    return jax.sharding.SingleDeviceSharding(dry_run.h100s(1)[0])


def like(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=on_one_card())


@functools.cache
def compiles_cudnn():
    try:
        jax.jit(lambda x: attention(x, x, x, causal=True, kernel="cudnn")).lower(like(1, 128, 4, 128)).compile()
    except jax.errors.JaxRuntimeError as error:
        if "deviceless" not in str(error).lower():
            raise
        return False
    return True


def needs_cudnn():
    if not compiles_cudnn():
        pytest.skip(f"JAX {jax.__version__} needs a card to compile cuDNN attention")


def placed(job, count=1, card="h100", **changes):
    """Where cuDNN cannot be compiled, an elementwise stand-in takes the place of attention."""

    def stand_in(q, k, v, segments, **_):
        return jax.lax.optimization_barrier(q * jnp.repeat(k * v, q.shape[2] // k.shape[2], axis=2))

    with pytest.MonkeyPatch.context() as patch:
        if not compiles_cudnn():
            patch.setattr("jaxstream.training.step.attention", stand_in)
        placement = planner(job, card, count, **changes).place(dry_run.h100s(count))
    program = Program(placement.steps[job.buckets[-1]].as_text())
    print(
        f"\nJAX {jax.__version__}, {count} {card}, {placement.layout}, {changes}: {placement.layout.memory}; "
        f"{program.matmul_flops / 1e12:.1f} TFLOP in matmuls; {program.memory_bound_bytes / 1e9:.0f} GB memory-bound"
    )
    return placement, program


@pytest.fixture(scope="module")
def one(job):
    return placed(job)


@pytest.fixture(scope="module")
def scanned(job):
    return placed(job, unroll=False)


@pytest.fixture(scope="module")
def eight(job):
    return placed(job, 8)


def test_matmul_flops_are_within_five_percent_of_those_needed(job, one, scanned, eight):
    bucket, decoder = job.buckets[-1], job.source.spec.decoder
    needed = step_flops(job.source.spec, job.config.model.train, np.array([[7168, bucket.frames, bucket.text]]))[0]
    needed -= decoder.num_layers * 7 * 7168**2 * decoder.hidden_size  # cuDNN's
    assert needed == pytest.approx(183e12, rel=0.01)
    for _, program in (one, scanned, eight):
        assert program.matmul_flops == pytest.approx(needed, rel=0.05)
        assert {kernel.inputs[0].dtype for kernel in program.of_kind("matmul") if kernel.flops > 1e9} <= {"bf16"}


def scopes(program):
    """The names in the paths by which a profile lists the program's kernels."""
    paths = (kernel.instruction.attribute(r'op_name="([^"]+)') for kernel in program.kernels)
    return {name for path in paths for name in re.findall(r"\w+", path)}


DECODER_SCOPES = {"decoder", "attention", "mlp"}


def test_a_profile_of_the_step_names_the_parts_of_the_model(one, scanned):
    for _, program in (one, scanned):
        assert scopes(program) >= DECODER_SCOPES | {"projector", "heads", "lm_head"}


def test_unrolling_spares_the_scans_copies(one, scanned):
    """With JAX 0.10 and 0.11 the step moves 169 GB, of which 105 are there without LoRA too."""
    (placement, program), stand_in = one, 0 if compiles_cudnn() else 8e9
    assert placement.stepper.execution.unrolled
    assert program.memory_bound_bytes < 172e9 + stand_in < 240e9 < scanned[1].memory_bound_bytes
    made = [array for kernel in program.of_kind("other") for array in kernel.instruction.results]
    weights = {(18944, 3584), (3584, 18944), (4608, 3584)}
    assert not [
        array for array in made if array.shape[-2:] in weights or (array.shape[:1] == (28,) and array.size > 1e7)
    ]


@pytest.mark.parametrize("count", [1, 8])
def test_the_step_fits_as_estimated_with_one_attention_call_each_way(job, count, request):
    needs_cudnn()
    (layout, *_), program = request.getfixturevalue("one" if count == 1 else "eight")
    assert layout[:2] == ((count, 1, 1), "named") and sum(layout.memory) < 55e9
    estimate = planner(job, "h100", count).estimate(*layout[:2])
    assert sum(estimate) == pytest.approx(sum(layout.memory), rel=0.1)
    calls = [kernel.instruction.attribute(r"__cudnn\$(\w+)") for kernel in program.of_kind("attention")]
    assert sorted(calls) == ["fmhaSoftmax"] * 28 + ["fmhaSoftmaxBackward"] * 28


def test_eight_cards_exchange_gradients_once_a_step(job, one, eight):
    def exchanged(program):
        return sum(kernel.runs * kernel.bytes for kernel in program.of_kind("collective"))

    (_, stepper, _), accumulate = eight
    assert not one[1].of_kind("collective")
    assert exchanged(accumulate) < 100  # each row's loss terms, for the log
    update = Program(stepper.update.lower(stepper.state, stepper.sums, np.float32(0)).compile().as_text())
    assert 0 <= exchanged(update) - 4 * sum(math.prod(job.shapes[name]) for name in job.trained) < 100


def test_split_weights_stay_in_a_scan(job):
    (layout, stepper, _), program = placed(job, 8, mesh=job.config.mesh.model_copy(update={"fsdp": 4}))
    assert layout.mesh == sharding.MeshShape(2, 4, 1) and not stepper.execution.unrolled
    assert sum(layout.memory) < 34 * GIB and program.matmul_flops < 1.05 * 183e12


def test_finetune_compiles_within_a_24_gb_card(job):
    model = job.config.model.model_copy(update={"train": ("lora", "projector", "heads")})
    layout = placed(job, card="rtx4090", model=model)[0].layout
    assert layout.remat == "full" and sum(layout.memory) <= 22 * GIB


def test_the_tower_does_the_needed_matmuls_and_copies_no_weight(job):
    needs_cudnn()
    spec = job.source.spec
    weights = tower_weights(spec, BF16, on_one_card(), "gpu")
    program = Program(
        steps.encode.lower(spec, "cudnn", weights, like(8, 384, 384, 3, dtype=jnp.uint8)).compile().as_text()
    )
    in_attention = 4 * 1152 * 729 * (25 * 729 + 169)
    assert program.matmul_flops / 8 == pytest.approx(spec.costs.tower_flops - in_attention, rel=0.01)
    assert len(program.of_kind("attention")) == 26 and program.memory_bound_bytes < 2e9
    assert scopes(program) >= {"tower", "attention", "mlp"}


LAYERS = 4


def watching(job, rows, length):
    """The arguments of a program of inference, for a decoder of a few layers."""
    spec = job.source.spec
    spec = spec.model_copy(update={"decoder": spec.decoder.model_copy(update={"num_layers": LAYERS})})
    weights = {
        name: described(name, parameter.shape, BF16, on_one_card(), unrolled=True)
        for name, parameter in named_parameters(StreamingModel(spec, fused=True)).items()
    }
    slots, row = Slots(sink=64, window=2048, spare=800), like(rows, dtype=jnp.int32)
    tokens = steps.Tokens(
        like(rows, length, dtype=jnp.int32),
        row,
        Cursor(row, like(rows, dtype=jnp.uint32), row, like(rows, 3, dtype=jnp.uint32)),
    )
    cache = KVCache(*[like(*slots.shape(spec.decoder, rows))] * 2)
    mesh = sharding.make_mesh(sharding.MeshShape(1, 1, 1), [*on_one_card().device_set])
    return steps.Setup(spec, slots, BF16, "cudnn", mesh), weights, cache, tokens


def prefilling(job, rows, frames, length):
    features = [like(*job.source.spec.geometry.features)] * (rows * frames)
    lowered = steps.prefill.lower(*watching(job, rows, length), features, like(rows, frames, dtype=jnp.int32))
    return lowered.compile().as_text()


@pytest.mark.parametrize(("rows", "frames", "length"), [(1, 16, 784), (8, 2, 104)])
def test_a_file_and_a_batch_go_through_cudnn_with_a_float32_log_sum(job, rows, frames, length):
    needs_cudnn()
    assert (
        len(re.findall(rf"f32\[{rows},28,{length}\].*__cudnn\$fmha", prefilling(job, rows, frames, length)))
        == LAYERS - 1
    )


def weight_matmuls(kernels):
    """The shapes of the weights that matmuls read."""
    read = (array for kernel in kernels if kernel.kind == "matmul" for array in kernel.inputs)
    return sorted(array.shape for array in read if array.size > 1.2e7)


LAYER = [(4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)]


def test_a_live_frame_reads_each_weight_once_in_four_matmuls_a_layer(job):
    program = Program(prefilling(job, 1, 1, 56))
    assert weight_matmuls(program.kernels) == sorted([*LAYER * LAYERS, (3584, 3584)])  # the last is the projector's
    assert max(kernel.bytes for kernel in program.of_kind("other")) < 3e7
    assert scopes(program) >= DECODER_SCOPES | {"projector", "heads"}


def test_a_reply_token_reads_each_weight_once_and_casts_none(job):
    setup, *rest = watching(job, 1, 5)
    program = Program(steps.decode.lower(setup, 200, (0,), *rest, steps.Sampler()).compile().as_text())
    token = [kernel for kernel in program.kernels if kernel.loops]
    weights = [*LAYER * LAYERS, (152064, 3584)]
    assert weight_matmuls(token) == sorted(weights)
    assert sum(kernel.bytes for kernel in token) < 1.05 * 2 * sum(map(math.prod, weights))
    assert len(token) < 40 * LAYERS + 20
    assert scopes(program) >= DECODER_SCOPES | {"lm_head"}


def rollout_step(job, step, shape, layers):
    """Compiles a step of GRPO's sampler as its engine calls it: on the trainer's own arrays, and on its mesh."""
    spec = job.source.spec.replace(decoder=job.source.spec.decoder.replace(num_layers=layers))
    job = replace(job, source=replace(job.source, spec=spec), shapes=parameter_shapes(spec))
    stepper = planner(job, count=8).stepper(shape, "named", shape.fsdp == 1, dry_run.h100s(8))
    mesh, rows, slots = stepper.execution.mesh, 4 * shape.slots, Slots(sink=0, window=8192, spare=208)

    def by_rows(*shape, dtype=jnp.int32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding.by_rows(mesh))

    weights = stepper.frozen | {name: x.update(dtype=BF16) for name, x in stepper.trained.items()}
    placement = NamedSharding(mesh, steps.CACHE_PARTITION)
    cache = KVCache(*[jax.ShapeDtypeStruct(slots.shape(spec.decoder, rows), BF16, sharding=placement)] * 2)
    cursor = Cursor(by_rows(rows), by_rows(rows, dtype=jnp.uint32), by_rows(rows), by_rows(rows, 3, dtype=jnp.uint32))
    tokens = steps.Tokens(by_rows(rows, 200 if step == "prefill" else 5), by_rows(rows), cursor)
    setup = steps.Setup(spec, slots, BF16, "cudnn" if compiles_cudnn() else "batched", mesh)
    if step == "prefill":
        features = by_rows(4 * rows, *spec.geometry.features, dtype=BF16)
        lowered = steps.prefill.lower(setup, weights, cache, tokens, features, by_rows(rows, 4))
    else:
        sampler = steps.Sampler(None, by_rows(rows, 2, dtype=jnp.uint32), by_rows(rows, dtype=jnp.float32))
        lowered = steps.decode.lower(setup, 200, (0,), weights, cache, tokens, sampler)
    return lowered.compile(), stepper.frozen, cache


def bytes_on_a_device(arrays):
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(arrays))


@pytest.mark.parametrize("step", ["prefill", "decode"])
@pytest.mark.parametrize(("shape", "layers"), [((8, 1, 1), LAYERS), ((1, 4, 2), 28)], ids=["data", "fsdp-tensor"])
def test_rollouts_on_a_mesh_copy_no_weights_and_never_gather_the_kv_cache(job, step, shape, layers):
    if step == "prefill":
        needs_cudnn()  # Without it, the scores of plain attention outweigh all that is measured here.
    compiled, frozen, cache = rollout_step(job, step, sharding.MeshShape(*shape), layers)
    memory, program = compiled.memory_analysis(), Program(compiled.as_text())
    exchanged = program.of_kind("collective")
    print(f"\n{step} on {shape}: {memory.temp_size_in_bytes / 1e6:.0f} MB of working space")

    # The KV cache is updated in place, and nothing else of any size comes out.
    assert memory.alias_size_in_bytes == bytes_on_a_device(cache)
    assert memory.output_size_in_bytes < memory.alias_size_in_bytes + 1e6
    # For the length of a reply, XLA keeps each device's own part of the KV cache in a layout that suits the matmuls.
    transposed = bytes_on_a_device(cache) if step == "decode" else 0
    assert memory.temp_size_in_bytes - transposed < bytes_on_a_device(frozen) / 6

    slots = cache.keys.shape[2]
    assert not [array for kernel in exchanged for array in kernel.inputs if slots in array.shape]
    if shape == (8, 1, 1):
        assert not exchanged
    if step == "decode":  # Only activations travel. Gathering the weights for each token would take over 1 GB.
        assert sum(kernel.runs * kernel.bytes for kernel in exchanged) < bytes_on_a_device(frozen) / 10
