"""A copy of the model on each of a host's devices, each in a thread that takes passes as it has room."""

import queue
import threading
from collections import defaultdict, deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

from jaxstream.inference.loading import LoadedModel
from jaxstream.inference.passes import Line, Pass, run_passes
from jaxstream.inference.settings import WatchSettings
from jaxstream.weights.source import Source

_MOST_QUERIES = 16
_LEAST_ROWS = {"cpu": 4, "accelerator": 8}
"""Rows reply together for the price of one, but an idle row costs a CPU as much as a busy one."""


def suited_rows(passes: Sequence[Pass], devices: Sequence[Any]) -> int:
    """A multiple of the most queries on a video, and no more than there is work for."""
    widest = min(max(len(one.items) for one in passes), _MOST_QUERIES)
    least = _LEAST_ROWS["cpu" if devices[0].platform == "cpu" else "accelerator"]
    each = sum(len(one.items) for one in passes) // len(devices)
    return widest * max(1, -(-min(least, each) // widest))


def run_replicas(
    source: Source, settings: WatchSettings, passes: Sequence[Pass], devices: Sequence[Any], rows: int
) -> Generator[Line, None, None]:
    """Each item's line, as it ends on any device. An error on one stops them all."""
    by_rate: dict[float | None, deque[Pass]] = defaultdict(deque)
    for view, items in passes:
        by_rate[view.fps if view else None] += (
            Pass(view, items[first : first + rows]) for first in range(0, len(items), rows)
        )
    results: queue.SimpleQueue[Line | BaseException | None] = queue.SimpleQueue()
    stop = threading.Event()

    def work(device: Any) -> None:
        try:
            model = LoadedModel.load(source, settings, device)
            for fps, waiting in by_rate.items():
                at_rate = replace(model, usage=model.usage.model_copy(update={"fps": fps or model.usage.fps}))
                for line in run_passes(at_rate, rows, _drained(waiting, stop), stop):
                    results.put(line)
            results.put(None)
        except BaseException as error:
            results.put(error)

    threads = [threading.Thread(target=work, args=(device,), daemon=True) for device in devices]
    for thread in threads:
        thread.start()
    try:
        for _ in threads:
            while (result := results.get()) is not None:
                if isinstance(result, BaseException):
                    raise result
                yield result
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def _drained(waiting: deque[Pass], stop: threading.Event) -> Iterator[Pass]:
    while not stop.is_set():
        try:
            yield waiting.popleft()
        except IndexError:
            return
