"""The training loop. It takes micro-batches and a loss from an objective, and knows nothing else about it."""

import functools
import gc
import math
import signal
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import jax
import numpy as np

from jaxstream import console, demo, runtime
from jaxstream.config import DEMO, Config
from jaxstream.errors import UserError, suggestion
from jaxstream.model.layers import Weights
from jaxstream.training import logging, run_folder
from jaxstream.training.batches import BatchSource
from jaxstream.training.dispatch import Dispatcher, StepResult, Stopped
from jaxstream.training.features import open_cache
from jaxstream.training.grpo.objective import GrpoObjective
from jaxstream.training.job import Job, prepare, usage_of
from jaxstream.training.objective import Objective
from jaxstream.training.planner import Devices, Planner
from jaxstream.training.step import State, Stepper, learning_rate
from jaxstream.training.supervised import SupervisedObjective
from jaxstream.weights import checkpoints, runs
from jaxstream.weights.checkpoints import Progress


def run(config: Config) -> None:
    """Starts the run that `config` describes, or resumes it, and trains it to its end."""
    runtime.dispatch_on_the_calling_thread()
    runtime.start(config.cluster)
    dtype = runtime.compute_dtype(config.model.dtype)
    with run_folder.held(config.run_dir) as check_lease, ExitStack() as resources:
        job, objective, saved = _open_run(config, dtype)
        if saved is None or saved.step < job.steps or _awaits_validation(job, saved):
            _train(job, objective, saved, dtype, check_lease, resources)
    console.say(*logging.next_commands(job))
    del objective
    gc.collect()  # Reference cycles would keep the weights on the devices, where the caller's next model needs room.


def _train(
    job: Job,
    objective: Objective,
    saved: Progress | None,
    dtype: np.dtype,
    check_lease: Callable[[], None],
    resources: ExitStack,
) -> None:
    config = job.config
    progress = saved or Progress()  # This follows the last step that was logged, which may be behind `state`.
    resumed_step, validate_first = progress.step, _awaits_validation(job, progress)
    console.say(f"Resuming {config.run_dir} from step {saved.step}" if saved else f"Starting a run in {config.run_dir}")

    # Lay the model out on the devices, start the data workers, and compile before any weight is read.
    devices = Devices.present()
    layout, stepper, accumulate = Planner(job, objective, dtype, devices).place(jax.devices())
    execution = stepper.execution
    cache = open_cache(config.cache, job.source, execution)
    console.say(*logging.layout_lines(job, layout, devices, dtype), logging.cache_line(job, cache, dtype))
    peak = runtime.peak_flops(dtype)
    source = resources.enter_context(closing(BatchSource(job, execution, cache, resumed_step, validate_first)))
    other_buckets = [bucket for bucket in source.steps.used_buckets() if bucket not in accumulate]
    accumulate |= objective.compile_each(stepper.lower, other_buckets, execution)
    update = stepper.compile_update()

    # Load the weights.
    frozen, state = _load_weights(job, stepper, saved)
    objective.start(source, execution, {**frozen, **state.trained})
    resources.enter_context(runtime.reusing_host_memory(layout.memory.step))
    sums = stepper.zero_sums()

    # Start the logs and the saver, and catch stop signals from here on.
    monitor = resources.enter_context(closing(logging.Monitor(job, progress, peak)))
    saver = checkpoints.Saver(config.run_dir, config.checkpoint, saved.step if saved else None)
    dispatcher = Dispatcher(execution.mesh, 60 * config.checkpoint.every_minutes)
    source.while_waiting = dispatcher.stop_if_alone
    resources.enter_context(dispatcher.catching_signals())
    resources.callback(saver.wait)
    profile = resources.enter_context(ExitStack())
    first_profiled, last_profiled = config.profile_steps or (None, None)

    def log_finished_steps(progress: Progress) -> Progress:
        for result in dispatcher.take_finished_steps():
            progress = _advance(progress, result)
            monitor.log_step(progress, result, objective.summarize(result.outcomes))
            saver.check()
            _check_health(job, progress, result)
        return progress

    def save_checkpoint(state: State, progress: Progress) -> None:
        check_lease()
        saver.save(state._asdict(), progress.model_copy(update={"history_entries": monitor.flush()}))
        dispatcher.restart_save_timer()

    try:
        for step in range(resumed_step if validate_first else resumed_step + 1, job.steps + 1):
            # Step. The guard turns a hidden transfer, which would stall the devices, into an error.
            if step > resumed_step:
                if step == first_profiled:
                    dispatcher.wait()
                    profile.enter_context(jax.profiler.trace(config.run_dir / logging.TENSORBOARD))
                    dispatcher.restart_step_timer()
                with jax.profiler.StepTraceAnnotation("train", step_num=step):
                    for batch in objective.batches(step, {**frozen, **state.trained}):
                        with jax.transfer_guard("disallow"):
                            sums, report = accumulate[batch.bucket](sums, state.trained, frozen, batch.arrays)
                        dispatcher.add(report, batch.examples)
                    rate = stepper.put_scalar(learning_rate(config.optimizer, step - 1, job.steps))
                    with jax.transfer_guard("disallow"):
                        state, sums, metrics = update(state, sums, rate)
                    dispatcher.add(metrics | source.take_costs())

            # Log. The host waits for the devices only if what follows needs this very step.
            validate = job.validates_after(step)
            every = config.checkpoint.every_steps
            save = dispatcher.save_due or step in (resumed_step, job.steps) or (every and step % every == 0)
            pause = validate or save or step == last_profiled
            if pause:
                dispatcher.wait()
            if step in (last_profiled, job.steps):
                profile.close()
            progress = log_finished_steps(progress)

            # Validate.
            if validate:
                summary = objective.validate(step, {**frozen, **state.trained}, dispatcher)
                monitor.log_validation(summary)
                finite = {name: value for name, value in summary.scalars.items() if math.isfinite(value)}
                progress = progress.model_copy(update={"validation": finite, "fit": summary.fit})
                source.take_costs()  # These costs belong to no step.

            # Checkpoint.
            if save or (validate and saver.beats_best(progress)):
                save_checkpoint(state, progress)
            if pause:
                dispatcher.restart_step_timer()
    except Stopped:
        # A step that was under way has touched only the summed gradients, so it is simply dropped.
        dispatcher.wait()
        progress = log_finished_steps(progress)
        save_checkpoint(state, progress)
        raise _interruption(dispatcher.signal, progress.step) from None


def _open_run(config: Config, dtype: np.dtype) -> tuple[Job, Objective, Progress | None]:
    """Reads the data and describes the run in its folder. Also returns the checkpoint to resume from, if any."""
    run_dir = config.run_dir
    saved = None
    damaged: dict[Path, str] = {}
    if runtime.is_first_host():
        checkpoints.remove_unfinished(run_dir)
        demo.make(config, run_dir / DEMO)
        saved, damaged = checkpoints.last_sound(run_dir)
    if (step := runtime.broadcast(saved.step if saved else -1)) >= 0:
        job = prepare(config, run_dir / DEMO, run_folder.pinned_videos(run_dir), runs.read_record(run_dir))
        job = run_folder.resumed(job, dtype)
        saved = checkpoints.read_progress(checkpoints.folder_of(run_dir, step))
    else:
        job = prepare(config, run_dir / DEMO)
    checkpoints.discard(damaged)
    objective = choose_objective(job)
    console.say(*logging.plan_lines(job))
    run_folder.check_hosts_agree(job, dtype)
    if runtime.is_first_host():
        run_folder.describe(job, config, dtype, usage_of(job, objective.trained_heads))
    return job, objective, saved


def _load_weights(job: Job, stepper: Stepper, saved: Progress | None) -> tuple[Weights, State]:
    loading = functools.partial(console.progress, desc="Loading weights", leave=False, delay=2)
    frozen = job.source.load(stepper.frozen, loading)
    if saved:
        return frozen, State(**checkpoints.restore(job.config.run_dir, saved.step, stepper.state._asdict()))
    return frozen, stepper.fresh_state(job.source.load(stepper.trained, loading))


def choose_objective(job: Job) -> Objective:
    objective = GrpoObjective(job) if job.config.objective == "grpo" else SupervisedObjective(job)
    metric = job.config.checkpoint.best
    datasets = {example.dataset for example in job.corpus.validation}
    known = [prefix + name for prefix in ("", *(f"{name}/" for name in datasets)) for name in objective.metric_names]
    if metric and datasets and metric not in known:
        raise UserError(f"checkpoint.best: validation gives no {metric}; {suggestion(metric, known)}")
    return objective


def _awaits_validation(job: Job, progress: Progress) -> bool:
    return job.validates_after(progress.step) and progress.validation is None


def _advance(progress: Progress, result: StepResult) -> Progress:
    is_bad = not result.metrics["finite"]
    return Progress(
        step=progress.step + 1,
        bad_steps=progress.bad_steps + is_bad,
        bad_steps_in_a_row=progress.bad_steps_in_a_row + 1 if is_bad else 0,
        failed_examples=progress.failed_examples + result.failed_examples,
    )


def _interruption(number: int, step: int) -> UserError:
    name = signal.Signals(number).name
    error = UserError(f"stopped by {name} and saved at step {step}; run the same command to go on")
    error.status = 128 + number
    return error


def _check_health(job: Job, progress: Progress, result: StepResult) -> None:
    """Stopping here saves nothing, so that a restart tries these steps again from the last checkpoint."""
    config = job.config
    if progress.bad_steps_in_a_row:
        suspects = [outcome for outcome in result.outcomes if not np.isfinite(outcome.report["loss"])]
        examples = (job.examples[outcome.number] for outcome in suspects or result.outcomes)
        names = ", ".join(f"{example.dataset} {example.id}" for example in examples) or "all failed to load"
        console.say(f"Step {progress.step} is not finite, and changes no weight. Its examples: {names}")
    if progress.bad_steps_in_a_row >= config.optimizer.max_bad_steps:
        advice = "lower optimizer.learning_rate" if result.outcomes else "check the disk that holds their videos"
        raise UserError(
            f"{progress.bad_steps_in_a_row} steps in a row were not finite; look at their examples, "
            f"{advice}, or raise optimizer.max_bad_steps"
        )
    if progress.failed_examples > math.ceil(config.loader.max_failed_share * job.plan.order.size):
        raise UserError(
            f"{progress.failed_examples} examples have failed, past loader.max_failed_share="
            f"{config.loader.max_failed_share:g} of the run; see {config.run_dir}/failed-examples-*.jsonl. "
            "Fix the videos or raise that fraction, and run the same command"
        )
