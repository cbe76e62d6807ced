"""The only calls into Orbax: trees of arrays written to a folder, and read back whole or leaf by leaf."""

import functools
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath

from jaxstream.errors import UserError
from jaxstream.files import read_object
from jaxstream.weights.tensors import Index, LazyTensor

# Orbax logs each failure with a traceback before it raises it, and we report what it raises.
logging.getLogger("absl").setLevel(logging.CRITICAL)
# When several of its writes fail at once it raises the first, and asyncio would log each other one at exit.
logging.getLogger("asyncio").addFilter(lambda record: "orbax" not in record.getMessage())

_CHUNK_BYTES = 2**24
_FILE_BYTES = 2**26
_NOTE = "_CHECKPOINT_METADATA"


def _unless_late_callback(unraisable: Any, report: Callable[[Any], Any] = sys.unraisablehook) -> None:
    """After one write fails, each that was under way calls back into the event loop that Orbax has closed."""
    if str(unraisable.exc_value) != "Event loop is closed":
        report(unraisable)


sys.unraisablehook = _unless_late_callback


def _handler(**options: Any) -> ocp.PyTreeCheckpointHandler:
    # Weights hardly compress, and trying takes longer than writing them.
    # XLA's pool of pinned memory is smaller than the state of a fully trained 7B model.
    return ocp.PyTreeCheckpointHandler(use_compression=False, enable_pinned_host_transfer=False, **options)


@contextmanager
def _reported(action: str, path: Path | None) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError) as error:  # TensorStore reports disk faults as ValueError
        cause = str(error).split(" [")[0].strip()
        raise UserError(f"{path} could not be {action}: {cause}") from None


class Writer:
    """Writes in the background. `save` returns once the arrays are copied to the host."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._on_done: Callable[[], None] = lambda: None
        self._checkpointer = ocp.AsyncCheckpointer(
            _handler(),
            async_options=ocp.options.AsyncOptions(post_finalization_callback=lambda: self._on_done()),
            # A mounted bucket cannot rename a folder in one step, so a file marks the end instead.
            atomicity_options=ocp.options.AtomicityOptions(mode=ocp.options.AtomicityMode.COMMIT_FILE),
        )

    def save(self, path: Path, tree: Any, on_done: Callable[[], None] = lambda: None) -> None:
        """`on_done` runs on the first host when every host's share is on disk."""
        self.wait()
        self._path, self._on_done = path, on_done
        with _reported("written", path):
            self._checkpointer.save(path.absolute(), args=ocp.args.PyTreeSave(tree))

    def check(self) -> None:
        """Raises if a write has failed."""
        with _reported("written", self._path):
            self._checkpointer.check_for_errors()

    def wait(self) -> None:
        with _reported("written", self._path):
            self._checkpointer.wait_until_finished()


def files(path: Path) -> list[Path]:
    """All of a saved tree that a read depends on. Orbax may still be adding to its note of when it saved."""
    return [file for file in path.rglob("*") if file.name not in (_NOTE, "commit_success.txt")]


def written_at(path: Path) -> float:
    """In seconds since 1970. It stands within a file, so a copy of the folder keeps it."""
    note = read_object(path / _NOTE) if (path / _NOTE).exists() else {}
    return (note.get("init_timestamp_nsecs") or 0) / 1e9


def restore(path: Path, like: Any) -> Any:
    """The leaves that `like` describes, straight into its shardings."""
    placement = ocp.checkpoint_utils.construct_restore_args(like)
    with _reported("read", path):
        args = ocp.args.PyTreeRestore(like, restore_args=placement, partial_restore=True)
        return _handler().restore(epath.Path(path.absolute()), args=args)


def _leaves(path: Path, branch: str) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    with _reported("read", path):
        found = _handler().metadata(epath.Path(path.absolute()))[branch]
        return {name: (tuple(leaf.shape), jax.numpy.dtype(leaf.dtype)) for name, leaf in found.items()}


def write_sliceable(path: Path, branch: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Saves `arrays` under one key, in chunks small enough that reading a shard reads little else."""
    chunks = {branch: {name: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES) for name in arrays}}
    args = ocp.args.PyTreeSave({branch: arrays}, chunks, ocdbt_target_data_file_size=_FILE_BYTES)
    # Nothing changes the arrays while we wait, so Orbax need not copy them first.
    in_place = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
    handler = _handler(type_handler_registry=ocp.type_handlers.create_type_handler_registry((np.ndarray, in_place)))
    with _reported("written", path):
        ocp.Checkpointer(handler).save(path.absolute(), args=args)


def open_sliceable(path: Path, branch: str) -> dict[str, LazyTensor]:
    """What `write_sliceable` saved. Orbax restores only whole arrays, so this asks its storage library."""

    def read(name: str, dtype: np.dtype, index: Index) -> np.ndarray:
        files = {"driver": "file", "path": f"{path.absolute()}/"}
        spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": files, "path": f"{branch}.{name}"}}
        with _reported("read", path):
            array = tensorstore.open(spec | {"fill_missing_data_reads": False}, read=True).result()
            # TensorStore refuses the slices past the end that NumPy shortens.
            inside = [
                slice(*i.indices(n)) if isinstance(i, slice) else i for i, n in zip(index, array.shape, strict=False)
            ]
            return array[tuple(inside)].read().result().view(dtype)

    leaves = _leaves(path, branch).items()
    return {name: LazyTensor(shape, dtype, functools.partial(read, name, dtype)) for name, (shape, dtype) in leaves}


def open_tensors(path: Path, branch: str) -> dict[str, LazyTensor]:
    """The arrays under one key of a saved tree, each read from disk when it is first needed."""

    def stored(name: str, shape: tuple[int, ...], dtype: np.dtype) -> LazyTensor:
        return LazyTensor(shape, dtype, lambda index: _read(path, branch, name, shape, dtype, stamp)[index])

    stamp = object()  # the same path may hold other arrays when it is opened again
    return {name: stored(name, *leaf) for name, leaf in _leaves(path, branch).items()}


@functools.lru_cache(maxsize=1)
def _read(path: Path, branch: str, name: str, shape: tuple[int, ...], dtype: np.dtype, _: object) -> np.ndarray:
    return restore(path, {branch: {name: np.broadcast_to(np.zeros((), dtype), shape)}})[branch][name]
