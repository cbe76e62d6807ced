import json
import signal
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxstream import recipes, sharding
from jaxstream.config import GrpoSettings, ModelSettings
from jaxstream.convert import convert
from jaxstream.data.example import Message
from jaxstream.demo import countdown
from jaxstream.demo.random_model import SHAPES, write_random_base
from jaxstream.errors import UserError
from jaxstream.inference import steps
from jaxstream.model.backbones.llava_onevision import LMMS
from jaxstream.train import train
from jaxstream.training.batches import BatchSource
from jaxstream.training.dry_run import dry_run
from jaxstream.training.grpo import rewards
from jaxstream.training.grpo.objective import action_log_probabilities, policy_loss
from jaxstream.training.grpo.rewards import Rollout
from jaxstream.training.step import Execution
from jaxstream.weights.load import open_model, with_new_parts
from jaxstream.weights.tensors import LazyTensor, to_files
from tests import small_runs
from tests.small_runs import history

TEXT_ONLY = SHAPES["tiny"].model_copy(update={"tower": None})


def rollout(*replies, answers=(("a red ball rolls", 2, 6), ("a dog barks", 10, 12))):
    said = tuple(Message("assistant", text, time) for time, text in replies)
    return Rollout("set", "one", "Narrate.", said, tuple(Message("assistant", a[0], span=a[1:]) for a in answers))


@pytest.mark.parametrize(
    ("replies", "timely", "stray", "repeats", "f1"),
    [
        ([], 0, 0, 0, 0),
        ([(2, "A red ball rolls."), (10, "a dog barks")], 1, 0, 0, 1),
        ([(6, "a red ball rolls")], 0.25, 0, 0, 2 / 3),
        ([(2, "a blue ball rolls")], 0.25, 0, 0, 0),
        ([(8, "a red ball rolls")], 0, -0.5, 0, 0),
        ([(2, "a red ball rolls"), (3, "it rolls on")], 0.5, 0, -0.5, 0.5),
        ([(2, "a red ball rolls"), (10, "a red ball rolls")], 0.5, 0, -0.5, 0.5),
    ],
)
def test_stream_rewards_on_worked_cases(replies, timely, stray, repeats, f1):
    found = [f(rollout(*replies)) for f in (rewards.timely, rewards.stray, rewards.repeats, rewards.reply_f1)]
    assert found == pytest.approx([timely, stray, repeats, f1])


@pytest.mark.parametrize(
    ("text", "form", "equation"),
    [
        ("<think>hm\n</think>\n<answer>2 * (5 + 3)</answer>", 1, 1),
        ("<think></think><answer>(3+5)×2 = 16</answer>", 1, 1),
        ("<think></think><answer>(3+5)*2 = 17</answer>", 1, 0),
        ("<think></think><answer>3 * 5 + 2</answer>", 1, 0),
        ("<think></think><answer>16</answer>", 1, 0),
        ("<think></think><answer>(3+5)*2*2/2</answer>", 1, 0),
        ("<answer>(3+5)*2</answer>", 0.25, 1),
        ("so <think></think><answer>(3+5)*2</answer>", 0.5, 1),
        ("<think></think><answer>(3+5)*2", 0.375, 0),
    ],
)
def test_countdown_rewards_on_worked_cases(text, form, equation):
    played = rollout((0, text), answers=[("(3 + 5) * 2", 0, 0)])
    assert (rewards.form(played), rewards.equation(played)) == (form, equation)


@pytest.mark.parametrize(
    "text", ["9**9**9**9", "1/(2-2)", "exit()", "2(3)", "7//2", "-3+5", "1.5*2", "(" * 90, "()", "1 2", "007", ""]
)
def test_only_plain_arithmetic_is_an_equation(text, recwarn):
    assert countdown.parse(text) is None and not recwarn


def test_each_puzzle_is_solved_by_its_answer_and_none_is_repeated(tmp_path):
    countdown.render(tmp_path)
    rows = [json.loads(line) for path in tmp_path.iterdir() for line in path.read_text().splitlines()]
    assert len({row["query"] for row in rows}) == len(rows) == sum(countdown.PUZZLES.values())
    for row in rows:
        numbers, value = countdown.parse(row["text"])
        assert row["query"].startswith(f"Make {value} from {list(numbers)} ")
    assert countdown.parse("1 / 3 * 9") == ((1, 3, 9), Fraction(3))


def test_advantages_are_standardised_and_equal_rewards_give_none():
    np.testing.assert_allclose(rewards.advantages([1, 2, 3]), [-1, 0, 1], atol=2e-4)
    advantage = rewards.advantages([0.1] * 3)
    batch = {"taken": np.ones((3, 2), bool), "sampled": np.zeros((3, 2)), "reference": np.zeros((3, 2))}
    slope = jax.grad(lambda x: policy_loss(GrpoSettings(), x, batch | {"advantage": advantage})[0].sum())(
        jnp.zeros((3, 2))
    )
    assert not advantage.any() and not slope.any()


@pytest.mark.parametrize(("body", "message"), [("1 / 0", "raised ZeroDivisionError"), ("float('nan')", "returned nan")])
def test_a_bad_reward_is_named_with_its_input(tmp_path, body, message):
    (tmp_path / "mine.py").write_text(f"def reward(rollout):\n    return {body}\n")
    mine = rewards.Rewards(GrpoSettings(functions={"mine": f"{tmp_path / 'mine.py'}:reward"}))
    with pytest.raises(UserError, match=f"(?s)reward mine {message}.*set one.*Narrate.*hello"):
        mine(rollout((1, "hello")))


def test_loss_and_gradient_agree_with_trl(tmp_path):
    torch, trl = pytest.importorskip("torch"), pytest.importorskip("trl")
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    write_random_base(tmp_path, TEXT_ONLY, ["text"])
    random, settings = np.random.default_rng(0), GrpoSettings(group=4, temperature=0.7, kl=0.3)
    tokens, taken = random.integers(2, 200, (4, 16)), np.arange(10) < np.array([[10], [1], [6], [3]])
    source = with_new_parts(open_model(tmp_path), ModelSettings(train=("decoder",)), 0)
    weights = {name: jnp.asarray(tensor.read(())) for name, tensor in source.tensors.items()}
    execution = Execution(sharding.make_mesh(sharding.MeshShape(1, 1, 1), jax.devices()[:1]), jnp.float32, "blocked")
    batch = {"tokens": tokens, "positions": np.tile(np.arange(5, 15), (4, 1)), "speaks": np.zeros((4, 0), bool)}

    def log_probabilities(weights):
        return action_log_probabilities(source.spec, settings.temperature, execution, weights, batch)

    now = np.asarray(jax.jit(log_probabilities)(weights))
    # Far enough from the policy that some ratios are clipped on each side.
    sampled, reference = (now + random.normal(0, 0.3, (2, 4, 10))).astype(np.float32)
    advantage = rewards.advantages([0, 1, 3, 0.5]).astype(np.float32)
    rest = {"taken": taken, "sampled": sampled, "reference": reference, "advantage": advantage}
    step = jax.jit(jax.value_and_grad(lambda w: policy_loss(settings, log_probabilities(w), rest)[0].mean()))
    loss, gradients = step(weights)

    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    options = {"use_cpu": True, "bf16": False, "report_to": "none"}
    model.config.architectures = ["Qwen2ForCausalLM"]
    model.config.save_pretrained(tmp_path)  # TRL loads its own reference model from the same folder
    trainer = trl.GRPOTrainer(
        model,
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=trl.GRPOConfig(str(tmp_path / "trl"), loss_type="grpo", beta=0.3, temperature=0.7, **options),
        train_dataset=Dataset.from_dict({"prompt": ["text"] * 8}),
        processing_class=PreTrainedTokenizerFast(
            tokenizer_file=str(tmp_path / "tokenizer.json"), eos_token="<|im_end|>"
        ),
    )
    trainer.current_gradient_accumulation_steps = 1
    inputs = {
        "prompt_ids": tokens[:, :6],
        "prompt_mask": np.ones((4, 6), int),
        "completion_ids": tokens[:, 6:],
        "completion_mask": taken.astype(int),
        "old_per_token_logps": sampled,
        "ref_per_token_logps": reference,
        "advantages": advantage,
    }
    theirs = trainer.compute_loss(model.train(), {name: torch.tensor(x) for name, x in inputs.items()})
    theirs.backward()
    assert float(loss) == pytest.approx(theirs.item(), rel=1e-4)
    ours = to_files({name: LazyTensor.of(np.asarray(x)) for name, x in gradients.items()}, LMMS)
    for name, parameter in model.named_parameters():
        wanted = parameter.grad.numpy()
        assert np.abs(ours[name].read(()) - wanted).max() <= 1e-4 * np.abs(wanted).max(), name


@pytest.fixture(scope="module")
def streams(small, tmp_path_factory):
    """GRPO on the small videos, with a reward of the user's that tells rollouts apart."""
    path = tmp_path_factory.mktemp("reward") / "mine.py"
    path.write_text("def talk(rollout):\n    return len(rollout.text) / 10\n")
    grpo = ["group=2", "temperature=0.8", "max_reply_tokens=3", "max_replies=2", f"functions.talk={path}:talk"]
    rest = ["steps=4", "validation.share=0.2", "validation.every_steps=2", "mesh.fsdp=2", "mesh.tensor=2"]
    return ["grpo", *small[1:], "model.train=[lora,heads,projector]", *rest, *(f"grpo.{one}" for one in grpo)]


@pytest.fixture(scope="module")
def finished(streams, tmp_path_factory):
    return train(*streams, "examples_per_device=2", f"run_dir={tmp_path_factory.mktemp('grpo')}").folder


def test_sampler_and_trainer_agree_and_the_policy_leaves_its_start(finished):
    assert min(count for _, count in history(finished, "replies")) > 0
    assert max(gap for _, gap in history(finished, "sampler_gap")) < 1e-5
    divergence = [kl for _, kl in history(finished, "kl")]
    assert max(divergence[:2]) < 1e-9 < 1e-4 < divergence[3]  # the first update has rate 0


def test_the_policy_learns_to_do_what_pays(streams, tmp_path):
    """The same run under a reward for talk and a penalty on it, which only the sign of the advantage tells apart."""
    only_talk = ["grpo.rewards={timely: 0, stray: 0, repeats: 0}", "steps=10", "examples_per_device=2"]
    steps.prefill.clear_cache()
    quiet = ["validation.every_steps=10", "validation.at_start=false"]
    replies = [
        np.array(
            history(
                train(
                    *streams, *only_talk, *quiet, f"grpo.rewards.talk={sign}", f"run_dir={tmp_path / str(sign)}"
                ).folder,
                "replies",
            )
        )
        for sign in (1, -1)
    ]
    assert steps.prefill._cache_size() == 1  # whatever the mix of frames and padding in a chunk
    assert replies[0][0, 1] == replies[1][0, 1]
    assert replies[0][-3:, 1].mean() > replies[1][-3:, 1].mean() + 0.5


def test_examples_with_no_reply_are_left_out_and_listed(finished):
    listed = [json.loads(line) for line in (finished / "left-out.jsonl").read_text().splitlines()]
    assert sorted(entry["dataset"] for entry in listed) == ["grounding"] * 12 + ["questions"] * 12


def test_rewards_and_rollouts_are_logged(finished):
    tags = {value.tag for _, value in small_runs.events(finished)}
    names = ("reward", "reward_spread", "reward_timely", "reward_talk", "kl", "reply_tokens")
    assert {
        *(f"train/{name}" for name in names),
        "validation/reply_f1",
        "rollouts/train",
        "rollouts/validation",
    } <= tags
    logged = {
        name: np.array(history(finished, f"reward_{name}"))[:, 1] for name in ("timely", "stray", "repeats", "talk")
    }
    total = logged["timely"] + (logged["stray"] + logged["repeats"]) / 2 + logged["talk"]
    np.testing.assert_allclose([reward for _, reward in history(finished, "reward")], total, atol=1e-5)


def test_a_stopped_run_resumes_to_the_same_bits_and_exports(streams, finished, tmp_path, monkeypatch):
    command, training = ([*streams, "examples_per_device=2", f"run_dir={tmp_path / 'run'}"], BatchSource.training)

    def stop_at_four(source, step):
        if step == 4:
            signal.raise_signal(signal.SIGTERM)
        return training(source, step)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="saved at step 3"):
        patch.setattr(BatchSource, "training", stop_at_four)
        train(*command)
    small_runs.assert_same_arrays(train(*command).folder, finished)
    convert(finished, tmp_path / "adapter", to="peft")
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


def test_two_hosts_sample_and_learn_what_one_does(streams, finished, tmp_path):
    hosts = small_runs.launch_hosts(
        [*streams, "examples_per_device=4", f"run_dir={tmp_path / 'run'}"], tmp_path / "log"
    )
    assert small_runs.finish(*hosts) == [0, 0], (tmp_path / "log.0").read_text()
    for key in ("reward", "loss", "eval_reward"):
        np.testing.assert_allclose(history(tmp_path / "run", key), history(finished, key), atol=1e-4)


def test_the_countdown_recipe_runs_on_a_model_without_a_tower(tmp_path):
    assert recipes.load_config("countdown").model.base == "Qwen/Qwen2.5-3B-Instruct"
    countdown.render(tmp_path / "run" / "demo")
    texts = (tmp_path / "run" / "demo" / "countdown-validation.jsonl").read_text().splitlines()
    write_random_base(tmp_path / "base", TEXT_ONLY, texts)
    small = ["steps=2", "grpo.group=2", "grpo.max_reply_tokens=5", "validation.max_examples=8", "loader.workers=0"]
    mesh = ["mesh.data=4", "mesh.tensor=2", "examples_per_device=2"]
    assert "<|im_start|>user\nMake " in dry_run(
        recipes.load_config("countdown", f"model.base={tmp_path / 'base'}", *small)
    )
    run_dir = train("countdown", f"model.base={tmp_path / 'base'}", f"run_dir={tmp_path / 'run'}", *small, *mesh).folder
    assert [tokens for _, tokens in history(run_dir, "reply_tokens")] == pytest.approx([5, 5], abs=0.5)
    assert max(gap for _, gap in history(run_dir, "sampler_gap")) < 1e-5
    assert [step for step, _ in history(run_dir, "eval_reward_form")] == [0, 2]
