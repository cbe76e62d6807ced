"""The work that the devices have been given and have not finished, and the hosts' agreement to stop or save.

The host stays a little ahead of the devices, and reads each result only when later work is queued behind
it. Every host reads the same results at the same point, so a vote that travels with them needs no other wait.
"""

import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxstream import sharding

_DEPTH = 2


class Stopped(Exception):
    """All hosts have agreed to stop."""


class Flight:
    def __init__(self, mesh: Mesh, save_every_seconds: float) -> None:
        self._queue: deque[tuple[Any, Callable[[Any], None]]] = deque()
        self._each_device = NamedSharding(mesh, P(mesh.axis_names))
        self._highest = jax.jit(lambda votes: votes.max(axis=0), out_shardings=sharding.replicated(mesh))
        # A lone CPU device has finished a call when it returns, so waiting would only blur the steps' times.
        self._depth = 0 if mesh.size == 1 and mesh.devices.flat[0].platform == "cpu" else _DEPTH
        self._interval = save_every_seconds
        self._received = 0
        self.signal = 0
        """The signal that some host received."""
        self.note_save()

    def note_save(self) -> None:
        self.save_due, self._saved_at = False, time.monotonic()

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        def receive(number: int, _: object) -> None:
            self._received = number

        in_main_thread = threading.current_thread() is threading.main_thread()
        before = {
            number: signal.signal(number, receive) for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def add(self, result: Any, on_done: Callable[[Any], None]) -> None:
        """`on_done` gets the result as NumPy arrays, a little later. Raises Stopped if the hosts are to stop."""
        entry = jax.copy_to_host_async(result), self._vote()
        self._queue.append((entry, on_done))
        while len(self._queue) > self._depth:
            self._land()
        self.stop_if_alone()
        if self.signal:
            raise Stopped

    def stop_if_alone(self) -> None:
        """A single host has no one to agree with, so it may stop at any point."""
        if self._received and jax.process_count() == 1:
            self.signal = self._received
            raise Stopped

    def drain(self) -> None:
        while self._queue:
            self._land()

    def _vote(self) -> Any:
        vote = np.array([self._received, time.monotonic() - self._saved_at >= self._interval], np.int32)
        if jax.process_count() == 1:
            return vote
        votes = np.tile(vote, (jax.local_device_count(), 1))
        return self._highest(jax.make_array_from_process_local_data(self._each_device, votes))

    def _land(self) -> None:
        entry, on_done = self._queue.popleft()
        result, (received, save_due) = jax.device_get(entry)
        self.signal, self.save_due = self.signal or int(received), self.save_due or bool(save_due)
        on_done(result)
