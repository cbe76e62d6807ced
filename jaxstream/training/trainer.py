"""The training loop. It takes batches and a loss from an objective, and knows nothing else about it."""

import functools
import math
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxstream import console, demo, runtime
from jaxstream.config import DEMO, Config
from jaxstream.data.plan import Bucket
from jaxstream.errors import UserError, suggestion
from jaxstream.model.layers import Weights
from jaxstream.training import host_memory, logging, memory, run_folder
from jaxstream.training.batches import BatchSource
from jaxstream.training.dispatch import Flight, Stopped
from jaxstream.training.features import open_cache
from jaxstream.training.flops import peak_flops
from jaxstream.training.grpo.objective import GrpoObjective
from jaxstream.training.job import Job, prepare
from jaxstream.training.logging import TENSORBOARD, Monitor
from jaxstream.training.objective import Objective, Outcome, outcomes_of
from jaxstream.training.planner import compile_steps, place
from jaxstream.training.step import State, Stepper, learning_rate
from jaxstream.training.supervised import SupervisedObjective
from jaxstream.training.watch_defaults import usage_of
from jaxstream.weights import checkpoints, runs
from jaxstream.weights.checkpoints import Progress, Saver


class Interrupted(UserError):
    """A signal stopped the run, after it saved."""

    def __init__(self, number: int, step: int) -> None:
        name = signal.Signals(number).name
        super().__init__(f"stopped by {name} and saved at step {step}; run the same command to go on")
        self.status = 128 + number


@dataclass
class Loop:
    job: Job
    objective: Objective
    stepper: Stepper
    accumulate: Mapping[Bucket, jax.stages.Compiled]
    source: BatchSource
    monitor: Monitor
    saver: Saver
    check_owner: Callable[[], None]
    peak_rate: float
    frozen: Weights
    state: State
    progress: Progress
    """Of the last step whose results have come back, which may be one behind `state`."""
    _outcomes: list[Outcome] = field(default_factory=list)
    _profiling: bool = False

    def run(self, validate_first: bool) -> None:
        config, stepper = self.job.config, self.stepper
        self._sums = stepper.zero_sums()
        self._update = stepper.update.lower(stepper.state, stepper.sums, np.float32(0)).compile()
        self._flight = flight = Flight(stepper.execution.mesh, 60 * config.checkpoint.every_minutes)
        self.source.while_waiting = flight.stop_if_alone
        self._restart_clock()
        with flight.catching_signals():
            try:
                if validate_first:
                    self._validate_and_save(validate=True, save=True)
                for step in range(self.progress.step + 1, self.job.steps + 1):
                    self._step(step)
                    every = config.checkpoint.every_steps
                    save = flight.save_due or step == self.job.steps or (every is not None and step % every == 0)
                    if save or self.job.validates_after(step):
                        self._validate_and_save(self.job.validates_after(step), save)
            except Stopped:
                # A step that was under way has touched only the summed gradients, so it is simply dropped.
                flight.drain()
                self._save()
                raise Interrupted(flight.signal, self.progress.step) from None
            finally:
                self.saver.wait()

    def _step(self, step: int) -> None:
        config = self.job.config
        first_profiled, last_profiled = config.profile_steps or (0, 0)
        if step == first_profiled:
            self._flight.drain()
            jax.profiler.start_trace(config.run_dir / TENSORBOARD)
            self._profiling = True
        for batch in self.objective.batches(step, {**self.frozen, **self.state.trained}):
            self._sums, report = self.accumulate[batch.bucket](
                self._sums, self.state.trained, self.frozen, batch.arrays
            )
            self._flight.add(report, functools.partial(self._collect, batch.examples))
        rate = np.float32(learning_rate(config.optimizer, step - 1, self.job.steps))
        self.state, self._sums, result = self._update(self.state, self._sums, rate)
        self._flight.add(result, functools.partial(self._finish, step))
        if self._profiling and step in (last_profiled, self.job.steps):
            self._flight.drain()
            jax.profiler.stop_trace()
            self._profiling = False

    def _collect(self, examples: np.ndarray, report: dict[str, Any]) -> None:
        self._outcomes += outcomes_of(examples, report)

    def _finish(self, step: int, result: dict[str, Any]) -> None:
        """Logs a step once its results have reached the host."""
        outcomes, self._outcomes = self._outcomes, []
        used = [outcome for outcome in outcomes if outcome.report["weight"]]
        before, bad = self.progress, not result["finite"]
        self.progress = Progress(
            step=step,
            bad_steps=before.bad_steps + bad,
            bad_steps_in_a_row=before.bad_steps_in_a_row + 1 if bad else 0,
            failed_examples=before.failed_examples + len({o.number for o in outcomes} - {o.number for o in used}),
        )
        seconds, waited = time.perf_counter() - self._clock, self.source.loader.waited - self._waited
        self._restart_clock()
        summary = self.objective.summarize(used)
        work = summary.scalars
        operations = work.pop("operations") + self.source.take_tower_operations()
        scalars = {
            "loss": float(result["loss"]),
            "grad_norm": float(result["grad_norm"]),
            "learning_rate": learning_rate(self.job.config.optimizer, step, self.job.steps),
            "bad_steps": self.progress.bad_steps,
            "failed_examples": self.progress.failed_examples,
            "seconds": seconds,
            "data_wait_seconds": waited,
            "frames_per_second": work["frames"] / seconds,
            "tokens_per_second": work["tokens"] / seconds,
            "utilisation": operations / seconds / self.peak_rate,
        }
        self.monitor.step(step, summary._replace(scalars=scalars | work))
        self.saver.check()
        self._check_health(used)

    def _check_health(self, used: Sequence[Outcome]) -> None:
        """Stopping here saves nothing, so that a restart tries these steps again from the last checkpoint."""
        config, progress = self.job.config, self.progress
        if progress.bad_steps_in_a_row:
            suspects = [outcome for outcome in used if not np.isfinite(outcome.report["loss"])] or used
            examples = (self.job.examples[outcome.number] for outcome in suspects)
            names = ", ".join(f"{example.dataset} {example.id}" for example in examples) or "all failed to load"
            console.say(f"Step {progress.step} is not finite, and changes no weight. Its examples: {names}")
        if progress.bad_steps_in_a_row >= config.optimizer.max_bad_steps:
            advice = "lower optimizer.learning_rate" if used else "check the disk that holds their videos"
            raise UserError(
                f"{progress.bad_steps_in_a_row} steps in a row were not finite; look at their examples, "
                f"{advice}, or raise optimizer.max_bad_steps"
            )
        if progress.failed_examples > math.ceil(config.loader.max_failed_share * self.job.plan.order.size):
            raise UserError(
                f"{progress.failed_examples} examples have failed, past loader.max_failed_share="
                f"{config.loader.max_failed_share:g} of the run; see {config.run_dir}/failed-examples-*.jsonl. "
                "Mend the videos or raise the share, and run the same command"
            )

    def _validate_and_save(self, validate: bool, save: bool) -> None:
        self._flight.drain()
        if validate:
            summary = self.objective.validate(self.progress.step, {**self.frozen, **self.state.trained}, self._flight)
            self.monitor.validation(self.progress.step, summary)
            finite = {name: value for name, value in summary.scalars.items() if math.isfinite(value)}
            self.progress = self.progress.model_copy(update={"validation": finite, "fit": summary.fit})
            self.source.take_tower_operations()
        if save or self.saver.beats_best(self.progress):
            self._save()
        self._restart_clock()

    def _save(self) -> None:
        self.check_owner()
        self.saver.save(self.state._asdict(), self.progress.model_copy(update=self.monitor.positions()))
        self._flight.note_save()

    def _restart_clock(self) -> None:
        self._clock, self._waited = time.perf_counter(), self.source.loader.waited


def choose_objective(job: Job) -> Objective:
    objective = GrpoObjective(job) if job.config.objective == "grpo" else SupervisedObjective(job)
    metric = job.config.checkpoint.best
    datasets = {example.dataset for example in job.corpus.validation}
    known = [prefix + name for prefix in ("", *(f"{name}/" for name in datasets)) for name in objective.metric_names]
    if metric and datasets and metric not in known:
        raise UserError(f"checkpoint.best: validation gives no {metric}; {suggestion(metric, known)}")
    return objective


def _note_training_videos(job: Job) -> None:
    """With those of the model that this run continues."""
    names = {(example.dataset, example.clip.name) for example in job.corpus.train if example.clip}
    own = runs.video_digests(job.corpus.videos["train"], names)
    runs.write_training_videos(job.config.run_dir, own | runs.read_training_videos(job.start.history))


def run(config: Config) -> None:
    host_memory.allocate_on_the_calling_thread()
    runtime.start(config.cluster)
    run_dir, first_host = config.run_dir, runtime.is_first_host()
    dtype = runtime.compute_dtype(config.model.dtype)
    with ExitStack() as stack:
        owner = stack.enter_context(run_folder.held(run_dir)) if first_host else None
        run_folder.check_shared(run_dir)
        if first_host:
            checkpoints.remove_unfinished(run_dir)
            demo.make(config, run_dir / DEMO)
        saved, damaged = checkpoints.last_sound(run_dir) if first_host else (None, {})
        last_saved = runtime.first_hosts(saved.step if saved else -1)
        resuming = last_saved >= 0

        earlier = (run_folder.pinned_videos(run_dir), runs.read_record(run_dir)) if resuming else (None, None)
        job, progress = prepare(config, run_dir / DEMO, *earlier), Progress()
        if resuming:
            job = run_folder.resumed(job, dtype)
            progress = checkpoints.read_progress(checkpoints.folder_of(run_dir, last_saved))
        checkpoints.discard(damaged)
        objective = choose_objective(job)
        console.say(*logging.plan_lines(job))
        # This also waits until every host has read the folder, before the first writes to it.
        if not runtime.hosts_agree(run_folder.shared_facts(job, dtype)):
            raise UserError(
                "the hosts differ in their settings, model or examples. Each needs the same arguments and files; "
                "--dry-run on each shows the videos that it cannot read"
            )
        if first_host:
            run_folder.describe(job, config, dtype, usage_of(job, objective.trained_heads))
            _note_training_videos(job)
        if job.corpus.left_out:
            console.say(f"What was left out is listed in {run_dir / run_folder.LEFT_OUT}")
        validate_first = job.validates_after(progress.step) and progress.validation is None
        if progress.step == job.steps and not validate_first:
            console.say(*logging.next_commands(job))
            return

        console.say(f"Resuming {run_dir} from step {progress.step}" if resuming else f"Starting a run in {run_dir}")
        devices = memory.present_devices()
        placement = place(job, objective, dtype, jax.devices(), devices)
        stepper, execution = placement.stepper, placement.stepper.execution
        cache = open_cache(config.cache, job.source, execution)
        console.say(*logging.layout_lines(job, placement.layout, devices, dtype), logging.cache_line(job, cache, dtype))
        rate = peak_flops(dtype)
        source = stack.enter_context(closing(BatchSource(job, execution, cache, progress.step, validate_first)))
        steps = compile_steps(job, objective, placement, source.steps.used_buckets())

        loading = functools.partial(console.progress, desc="Loading weights", leave=False, delay=2)
        frozen = job.source.load(stepper.frozen, loading)
        if resuming:
            state = State(**checkpoints.restore(run_dir, progress.step, stepper.state._asdict()))
        else:
            state = stepper.fresh_state(job.source.load(stepper.trained, loading))
        objective.start(source, execution, {**frozen, **state.trained})

        with host_memory.kept(placement.layout.memory.step), closing(Monitor(job, progress)) as monitor:
            loop = Loop(
                job=job,
                objective=objective,
                stepper=stepper,
                accumulate=steps,
                source=source,
                monitor=monitor,
                saver=checkpoints.Saver(run_dir, config.checkpoint, last_saved),
                check_owner=owner.check if owner else lambda: None,
                peak_rate=rate,
                frozen=frozen,
                state=state,
                progress=progress,
            )
            loop.run(validate_first)
    console.say(*logging.next_commands(job))
