"""Keeps the host ahead of the devices, and lets the hosts agree on when to stop or save.

The host reads a result only when later work is queued behind it, so the devices never wait for the host. Every host
reads the same results at the same point, so a vote that travels with each result needs no wait of its own.
"""

import operator
import signal
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxstream import sharding
from jaxstream.training.step import Arrays

_MAX_PENDING = 2


class Stopped(Exception):
    """All hosts have agreed to stop."""


class Outcome(NamedTuple):
    """One example's row of what the devices reported. An example that failed to load has weight 0."""

    number: int
    report: dict[str, Any]


class StepResult(NamedTuple):
    """What a step gave, once all of it has reached the host."""

    metrics: dict[str, Any]
    outcomes: list[Outcome]
    """There is one for each example that was loaded."""
    failed_examples: int
    seconds: float


class Dispatcher:
    """Holds the results that the devices still owe. Adding one raises Stopped if the hosts have agreed to stop."""

    def __init__(self, mesh: Mesh, save_every_seconds: float) -> None:
        self._each_device = NamedSharding(mesh, P(mesh.axis_names))
        self._highest = jax.jit(lambda votes: votes.max(axis=0), out_shardings=sharding.replicated(mesh))
        # A lone CPU device has finished a call when it returns, so reading late would only blur the steps' times.
        self._max_pending = 0 if mesh.size == 1 and mesh.devices.flat[0].platform == "cpu" else _MAX_PENDING
        self._save_every_seconds = save_every_seconds
        self._pending: deque[tuple[Arrays, Any, np.ndarray | None]] = deque()
        self._outcomes: list[Outcome] = []
        self._finished: list[StepResult] = []
        self._own_signal = 0
        self.signal = 0
        """This is the signal that some host received."""
        self.restart_save_timer()
        self.restart_step_timer()

    def restart_save_timer(self) -> None:
        self.save_due = False
        self._saved_at = time.monotonic()

    def restart_step_timer(self) -> None:
        self._step_began = time.perf_counter()

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        def receive(number: int, _: object) -> None:
            self._own_signal = number

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        handlers = {number: signal.signal(number, receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def add(self, result: Arrays, examples: np.ndarray | None = None) -> None:
        """Takes a micro-batch's report with its `examples`, or else the metrics of the update that ends a step."""
        self._pending.append((jax.copy_to_host_async(result), self._vote(), examples))
        self.wait(self._max_pending)
        self.stop_if_alone()
        if self.signal:
            raise Stopped

    def stop_if_alone(self) -> None:
        """A single host has no one to agree with, so it may stop at any point."""
        if self._own_signal and jax.process_count() == 1:
            self.signal = self._own_signal
            raise Stopped

    def wait(self, still_pending: int = 0) -> None:
        """Reads the oldest results, until no more than `still_pending` are left."""
        while len(self._pending) > still_pending:
            result, vote, examples = self._pending.popleft()
            result, (some_signal, save_due) = jax.device_get((result, vote))
            self.signal = self.signal or int(some_signal)
            self.save_due = self.save_due or bool(save_due)
            if examples is None:
                seconds = time.perf_counter() - self._step_began
                self._finished.append(StepResult(result, *self._take_outcomes(), seconds))
                self.restart_step_timer()
            else:
                for row in np.flatnonzero(examples >= 0):
                    self._outcomes.append(Outcome(int(examples[row]), jax.tree.map(operator.itemgetter(row), result)))

    def take_finished_steps(self) -> list[StepResult]:
        """Returns the steps that have reached the host since the last call. It does not wait for any."""
        finished, self._finished = self._finished, []
        return finished

    def fetch(self, reports: Iterable[tuple[Arrays, np.ndarray]]) -> list[Outcome]:
        """Reads a validation's reports, each with its examples. No step may be pending."""
        for report, examples in reports:
            self.add(report, examples)
        self.wait()
        return self._take_outcomes()[0]

    def _take_outcomes(self) -> tuple[list[Outcome], int]:
        """Returns the outcomes of the examples that were loaded, and the number of those that failed."""
        outcomes, self._outcomes = self._outcomes, []
        loaded = [outcome for outcome in outcomes if outcome.report["weight"]]
        return loaded, len({outcome.number for outcome in outcomes} - {outcome.number for outcome in loaded})

    def _vote(self) -> Any:
        vote = np.array([self._own_signal, time.monotonic() - self._saved_at >= self._save_every_seconds], np.int32)
        if jax.process_count() == 1:
            return vote
        votes = np.tile(vote, (jax.local_device_count(), 1))
        return self._highest(jax.make_array_from_process_local_data(self._each_device, votes))
