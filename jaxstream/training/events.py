"""A TensorBoard event file that can be cut back to a checkpoint, so that it shows each step once."""

import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from jaxstream.files import replacing

_PREFIX = "events.out.tfevents."


class EventFile:
    def __init__(self, folder: Path, keep_bytes: int) -> None:
        """Starts with the first `keep_bytes` of the folder's file, under a new name that TensorBoard notices."""
        older = sorted(folder.glob(f"{_PREFIX}*.jaxstream"))
        path = folder / f"{_PREFIX}{time.time_ns() // 1000}.jaxstream"
        with replacing(path) as file:
            if older and older[-1].stat().st_size >= keep_bytes:
                with older[-1].open("rb") as before:
                    file.write(before.read(keep_bytes))
        for stale in older:
            stale.unlink()
        self._file = path.open("ab")
        self._records = RecordWriter(self._file)
        self.is_new = self._file.tell() == 0
        if self.is_new:
            self._write(file_version="brain.Event:2")

    def _write(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._file.flush()

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        entries = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write(step=step, summary=Summary(value=entries))

    def picture(self, step: int, tag: str, png: bytes) -> None:
        width, height = struct.unpack(">II", png[16:24])
        image = Summary.Image(width=width, height=height, encoded_image_string=png)
        self._write(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))

    def text(self, step: int, tag: str, text: str) -> None:
        """Indented as a code block, so that none of it is read as Markdown."""
        self._write(step=step, summary=text_pb(tag, "\n".join(f"    {line}" for line in text.splitlines())))

    def hyperparameters(self, values: Mapping[str, Any]) -> None:
        plain = {key: x if isinstance(x, bool | int | float) else str(x) for key, x in values.items()}
        self._write(summary=Summary.FromString(hparams_pb(plain).SerializeToString()))

    def sync(self) -> int:
        """Puts the file on disk, and returns its length."""
        os.fsync(self._file.fileno())
        return self._file.tell()

    def close(self) -> None:
        self._file.close()
