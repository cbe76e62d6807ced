"""Times a GRPO step on countdown prompts, in jaxstream and in TRL, on the same model, LoRA and batch.

Each side samples, scores with its starting model, and updates. Replies end where they end, so each side's
sampled tokens a second stand beside its time for a step.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from jaxstream.data.example import Message
from jaxstream.demo import countdown
from jaxstream.files import read_json
from jaxstream.hardware import usable_cores
from jaxstream.recipes import load_config
from jaxstream.train import train

Steps = list[tuple[float, float]]
"""For each step, its seconds and the mean length of its replies."""


def _jaxstream(arguments: list[str], _: Path) -> Steps:
    history = read_json(train(*arguments).folder / "trainer_state.json")["log_history"]
    return [(entry["seconds"], entry["reply_tokens"]) for entry in history if "seconds" in entry]


def _trl(arguments: list[str], puzzles: Path) -> Steps:
    import peft
    import torch
    import transformers
    import trl
    from datasets import Dataset

    from jaxstream.training.grpo.rewards import Rollout, form

    config, on_gpu = load_config(*arguments), torch.cuda.is_available()
    system = {"role": "system", "content": config.prompts.system}
    rows = map(json.loads, puzzles.read_text().splitlines())
    prompts = [[system, {"role": "user", "content": row["query"]}] for row in rows]
    ended, lengths = [], []

    def reward(completions: list, completion_ids: list, **_: Any) -> list[float]:
        lengths.append(statistics.mean(map(len, completion_ids)))
        return [form(Rollout("", "", "", (Message("assistant", turns[0]["content"]),), ())) for turns in completions]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if on_gpu:
                torch.cuda.synchronize()
            ended.append(time.perf_counter())

    lora = config.model.lora
    settings = trl.GRPOConfig(
        str(config.run_dir),
        max_steps=config.steps,
        num_generations=config.grpo.group,
        per_device_train_batch_size=config.grpo.group,
        gradient_accumulation_steps=config.examples_per_step,
        max_completion_length=config.grpo.max_reply_tokens,
        learning_rate=config.optimizer.learning_rate,
        beta=config.grpo.kl,
        loss_type="grpo",
        bf16=on_gpu,
        use_cpu=not on_gpu,
        activation_checkpointing=False,
        model_init_kwargs={"dtype": "bfloat16" if on_gpu else "float32"},
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    trainer = trl.GRPOTrainer(
        config.model.base,
        reward_funcs=reward,
        args=settings,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        peft_config=peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.targets)),
        callbacks=[Clock()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    ended.append(time.perf_counter())
    trainer.train()
    return [(end - start, length) for start, end, length in zip(ended, ended[1:], lengths, strict=False)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark grpo", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--prompts", type=int, default=2, help="a step, with eight rollouts each")
    parser.add_argument("--reply-tokens", type=int, default=32)
    parser.add_argument("--steps", type=int, default=2, help="timed, after one that is not")
    options = parser.parse_args(argv)
    sides: dict[str, Callable[[list[str], Path], Steps]] = {"TRL": _trl, "jaxstream": _jaxstream}
    lines = [f"| {options.model}, {usable_cores()} cores | seconds a step | reply tokens a second |", "|---|---|---|"]
    with tempfile.TemporaryDirectory() as name:
        countdown.render(folder := Path(name))
        puzzles = folder / "countdown-validation.jsonl"
        for side, run in sides.items():
            arguments = [
                "countdown",
                f"data={puzzles}",
                f"model.base={options.model}",
                f"run_dir={folder / side}",
                f"steps={options.steps + 1}",
                f"examples_per_step={options.prompts}",
                f"examples_per_device={options.prompts}",
                f"grpo.max_reply_tokens={options.reply_tokens}",
                "loader.workers=0",
            ]
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, lengths = zip(*process.submit(run, arguments, puzzles).result()[1:], strict=True)
            tokens = sum(lengths) * options.prompts * load_config(*arguments).grpo.group
            lines.append(f"| {side} | {statistics.mean(seconds):.2f} | {tokens / sum(seconds):.1f} |")
    print("\n".join(lines))
