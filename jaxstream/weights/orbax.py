"""The only calls into Orbax: the arrays of checkpoints, and converted folders, which hold a whole model."""

import functools
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath

from jaxstream.data.tokenizer import Tokenizer
from jaxstream.errors import UserError
from jaxstream.files import read_object
from jaxstream.model.network import parameter_shapes
from jaxstream.model.weight_names import part_of
from jaxstream.weights import formats, hf
from jaxstream.weights.source import Description, ModelSource, digest_of
from jaxstream.weights.tensors import Index, LazyTensor, Tensors, from_files, split_into_shards, to_files

_CHUNK_BYTES = 2**24
_FILE_BYTES = 2**26
_PART_BYTES = 2**30
_METADATA = "_CHECKPOINT_METADATA"
_BRANCH = "weights"
_ORIGINAL = "original"


@contextmanager
def _quiet() -> Iterator[None]:
    """Keeps Orbax's tracebacks off the screen while it works. It raises each failure too, and we report that."""
    absl, asyncio, hook = logging.getLogger("absl"), logging.getLogger("asyncio"), sys.unraisablehook

    def is_critical(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.CRITICAL

    def is_not_from_orbax(record: logging.LogRecord) -> bool:
        return "orbax" not in record.getMessage()

    def unless_late_callback(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            hook(unraisable)

    absl.addFilter(is_critical)
    asyncio.addFilter(is_not_from_orbax)
    sys.unraisablehook = unless_late_callback
    try:
        yield
    finally:
        absl.removeFilter(is_critical)
    # These two stay after a failure. The other transfers that were under way then call back into an event loop that
    # Orbax has closed, and asyncio logs their errors as late as at exit.
    asyncio.removeFilter(is_not_from_orbax)
    if sys.unraisablehook is unless_late_callback:
        sys.unraisablehook = hook


@contextmanager
def _reported(action: str, path: Path | None) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError) as error:  # TensorStore reports disk errors as ValueError.
        cause = str(error).split(" [")[0].strip()
        raise UserError(f"{path} could not be {action}: {cause}") from None


def _handler(**options: Any) -> ocp.PyTreeCheckpointHandler:
    # Weights hardly compress, and trying takes longer than writing them.
    # XLA's pool of pinned memory is smaller than the state of a fully trained 7B model.
    return ocp.PyTreeCheckpointHandler(use_compression=False, enable_pinned_host_transfer=False, **options)


class AsyncWriter:
    """Writes in the background. `save` returns once the arrays are copied to the host."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._on_done: Callable[[], None] = lambda: None
        self._while_writing = ExitStack()
        with _quiet():
            self._checkpointer = ocp.AsyncCheckpointer(
                _handler(),
                async_options=ocp.options.AsyncOptions(post_finalization_callback=lambda: self._on_done()),
                # A mounted bucket cannot rename a folder in one step, so a file marks the end instead.
                atomicity_options=ocp.options.AtomicityOptions(mode=ocp.options.AtomicityMode.COMMIT_FILE),
            )

    def save(self, path: Path, tree: Any, on_done: Callable[[], None]) -> None:
        """`on_done` runs on the first host when every host's shards are on disk."""
        self.wait()
        self._path, self._on_done = path, on_done
        with ExitStack() as stack, _reported("written", path):
            stack.enter_context(_quiet())
            self._checkpointer.save(path.absolute(), args=ocp.args.PyTreeSave(tree))
            self._while_writing = stack.pop_all()

    def check(self) -> None:
        """Raises if a write has failed."""
        with self._while_writing as stack, _reported("written", self._path):
            self._checkpointer.check_for_errors()
            self._while_writing = stack.pop_all()

    def wait(self) -> None:
        with self._while_writing, _reported("written", self._path):
            self._checkpointer.wait_until_finished()


def add_checksums(folder: Path, tree: Path) -> None:
    """Covers all that a read depends on. Orbax may still be adding to its metadata on when it saved."""
    formats.add_checksums(
        folder, [file for file in tree.rglob("*") if file.name not in (_METADATA, "commit_success.txt")]
    )


def written_at(path: Path) -> float:
    """Gives seconds since 1970. The time is stored within a file, so a copy of the folder keeps it."""
    metadata = read_object(path / _METADATA) if (path / _METADATA).exists() else {}
    return (metadata.get("init_timestamp_nsecs") or 0) / 1e9


def restore(path: Path, like: Any) -> Any:
    """Reads the leaves that `like` describes straight into its shardings."""
    placement = ocp.checkpoint_utils.construct_restore_args(like)
    with _quiet(), _reported("read", path):
        args = ocp.args.PyTreeRestore(like, restore_args=placement, partial_restore=True)
        return _handler().restore(epath.Path(path.absolute()), args=args)


def write_sliceable(path: Path, branch: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Saves `arrays` under one key, in chunks small enough that reading a shard reads little else."""
    chunks = {branch: {name: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES) for name in arrays}}
    args = ocp.args.PyTreeSave({branch: arrays}, chunks, ocdbt_target_data_file_size=_FILE_BYTES)
    # Nothing changes the arrays while we wait, so Orbax need not copy them first.
    in_place = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
    registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, in_place))
    with _quiet(), _reported("written", path):
        ocp.Checkpointer(_handler(type_handler_registry=registry)).save(path.absolute(), args=args)


def open_sliceable(path: Path, branch: str, verify: Callable[[], None] = lambda: None) -> dict[str, LazyTensor]:
    """Opens the arrays under one key. Orbax restores only whole arrays, so this asks its storage library."""

    def read(name: str, index: Index) -> np.ndarray:
        verify()
        files = {"driver": "file", "path": f"{path.absolute()}/"}
        spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": files, "path": f"{branch}.{name}"}}
        with _reported("read", path):
            array = tensorstore.open(spec | {"fill_missing_data_reads": False}, read=True).result()
            # TensorStore refuses the slices past the end that NumPy shortens.
            sizes = zip(index, array.shape, strict=False)
            inside = tuple(slice(*i.indices(size)) if isinstance(i, slice) else i for i, size in sizes)
            return array[inside].read().result().view(dtypes[name])

    with _quiet(), _reported("read", path):
        leaves = _handler().metadata(epath.Path(path.absolute()))[branch]
    dtypes = {name: jax.numpy.dtype(leaf.dtype) for name, leaf in leaves.items()}
    return {name: LazyTensor(tuple(x.shape), dtypes[name], functools.partial(read, name)) for name, x in leaves.items()}


def open_tensors(path: Path, branch: str) -> dict[str, LazyTensor]:
    """Opens a checkpoint's arrays. Their chunks span all layers, so the array in use is read whole and kept."""
    stored = open_sliceable(path, branch)
    read_whole = functools.lru_cache(maxsize=1)(lambda name: stored[name].read(()))

    def read(name: str, index: Index) -> np.ndarray:
        return read_whole(name)[index]

    return {name: replace(x, read=functools.partial(read, name)) for name, x in stored.items()}


def _part(folder: Path, number: int) -> Path:
    return folder / "weights" / f"part-{number:03d}"


def tensors_of(source: ModelSource) -> Tensors:
    """A converted folder has one array for each layer, so that neither writing nor reading holds a whole stack."""
    return {**to_files(source.tensors, source.spec.stored_names), **source.unused}


def write(source: ModelSource, tensors: Tensors, folder: Path) -> None:
    """Writes a converted folder, with one part in memory at a time."""
    parts = split_into_shards(tensors, _PART_BYTES)
    digests: dict[str, str] = {}
    for number, part in enumerate(parts):
        arrays = {name: tensor.read(()) for name, tensor in part.items()}
        write_sliceable(_part(folder, number), _BRANCH, arrays)
        add_checksums(folder, _part(folder, number))
        digests |= {name: digest_of(LazyTensor.of(array)) for name, array in arrays.items()}
        del arrays  # Otherwise they would stay in memory while the next part is read.
    source.tokenizer.save(folder)
    hf.copy_base_files(source, folder / _ORIGINAL, (*formats.PROMPT_FILES, formats.CONFIG))
    source.description("jaxstream").replace(parts=len(parts), digests=digests).write(folder)


def open_converted(folder: Path, described: Description) -> ModelSource:
    files: dict[str, LazyTensor] = {}
    parts = [_part(folder, number) for number in range(described.parts)]
    for part, verify in zip(parts, formats.checksum_verifiers(folder, parts), strict=True):
        files |= open_sliceable(part, _BRANCH, verify)
    spec, origin = described.spec, described.origin
    shapes = parameter_shapes(spec)
    if origin.tower:  # Separate parts have a projector only once it is trained.
        shapes = {name: x for name, x in shapes.items() if part_of(name) != "projector" or name in origin.changed}
    keys = {name: spec.stored_names.file_names(name, shape) for name, shape in shapes.items()}
    used = {key for layers in keys.values() for key in layers}
    unused = {key: tensor for key, tensor in files.items() if key not in used}
    tensors = from_files(files, shapes, spec.stored_names, folder, unused)
    source = ModelSource(spec, tensors, Tokenizer.load(folder), described.usage, unused, origin, folder / _ORIGINAL)
    if used <= described.digests.keys():
        source.digests.update({tensors[name]: [described.digests[key] for key in keys[name]] for name in tensors})
    return replace(source, history=folder)
