"""Sets a run up, from its config to its loop."""

import functools
from contextlib import ExitStack, closing

import jax

from jaxstream import console, runtime
from jaxstream.config import DEMO, Config
from jaxstream.errors import UserError, suggestion
from jaxstream.training import embedded, host_memory, memory, report, run_folder
from jaxstream.training.batches import BatchSource
from jaxstream.training.features import open_cache
from jaxstream.training.grpo.objective import Rewarded
from jaxstream.training.job import Job, prepare
from jaxstream.training.loop import Loop
from jaxstream.training.monitor import Monitor
from jaxstream.training.objective import Objective
from jaxstream.training.placement import compile_steps, place
from jaxstream.training.step import State
from jaxstream.training.supervised import Supervised
from jaxstream.training.usage import usage_of
from jaxstream.training.work import peak_rate
from jaxstream.weights import checkpoints, runs, training_videos
from jaxstream.weights.checkpoints import Progress


def choose_objective(job: Job) -> Objective:
    objective = Rewarded(job) if job.config.objective == "grpo" else Supervised(job)
    metric = job.config.checkpoint.best
    datasets = {example.dataset for example in job.corpus.validation}
    known = [prefix + name for prefix in ("", *(f"{name}/" for name in datasets)) for name in objective.metric_names]
    if metric and datasets and metric not in known:
        raise UserError(f"checkpoint.best: validation gives no {metric}; {suggestion(metric, known)}")
    return objective


def _note_training_videos(job: Job) -> None:
    """With those of the model that this run continues."""
    names = {(example.dataset, example.clip.name) for example in job.corpus.train if example.clip}
    own = training_videos.of_probes(job.corpus.videos["train"], names)
    training_videos.write(job.config.run_dir, own | training_videos.read(job.start.history))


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
            embedded.make(config, run_dir / DEMO)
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
        console.say(*report.plan_lines(job))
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
            console.say(*report.next_commands(job))
            return

        console.say(f"Resuming {run_dir} from step {progress.step}" if resuming else f"Starting a run in {run_dir}")
        devices = memory.present_devices()
        placement = place(job, objective, dtype, jax.devices(), devices)
        stepper, execution = placement.stepper, placement.stepper.execution
        cache = open_cache(config.cache, job.source, execution)
        console.say(*report.layout_lines(job, placement.layout, devices, dtype), report.cache_line(job, cache, dtype))
        rate = peak_rate(dtype)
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
    console.say(*report.next_commands(job))
