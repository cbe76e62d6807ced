"""Opens a video safely: a file as packets, with its first frame, true end and exact seeks, or a folder as images."""

import itertools
import re
import stat
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from av.stream import Discard, Disposition

from jaxstream.errors import UserError

JOIN_SECONDS = 1
"""In a broadcast format, times that go back by more than this belong to another recording that was joined on."""
_IMAGE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
# FFmpeg opens all of these as if they were videos.
_NOT_VIDEOS = {"concat", "dash", "hls", "imf", "image2", "tty", "bin", "xbin", "adf", "idf"}
# These store no presentation times, or only some, so FFmpeg's are guesses where frames are reordered.
_DECODE_ORDER_FORMATS = {"avi", "asf", "mpeg"}
# Old files have titles that are not UTF-8. PyAV 19 accepts them unasked, and has dropped the option.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
_MAX_LEADING_PACKETS = 2000
_MAX_SECONDS = Fraction(10**7)


class VideoError(UserError):
    """A video is absent, empty, not a video, or broken. The message names the file and the cause."""


class VideoSource:
    """Times are in ticks of `tick` seconds. The first frame is shown at `origin`, and the last known until `end`."""

    path: Path
    tick: Fraction
    origin = end = 0

    def close(self) -> None:
        pass

    def seconds(self, ticks: int) -> Fraction:
        return (ticks - self.origin) * self.tick

    def duration(self) -> Fraction:
        return self.seconds(self.end)

    def broken(self, ticks: int, cause: object) -> VideoError:
        return VideoError(f"{self.path}: breaks at {max(0.0, float(self.seconds(ticks))):.1f} s: {cause}")


class ImageFolder(VideoSource):
    """Image `n`, in the natural order of the names, is shown at tick `n`."""

    def __init__(self, path: Path, fps: Fraction | None) -> None:
        if fps is None or fps <= 0:
            raise VideoError(f"{path}: a folder of images needs a positive frame rate to be a video")
        images = (file for file in path.iterdir() if file.suffix.lower() in _IMAGE_SUFFIXES)
        self._files = sorted((file for file in images if not file.name.startswith(".")), key=_natural_order)
        if not self._files:
            raise VideoError(f"{path}: empty: the folder has no images")
        self.path, self.tick, self.end = path, 1 / fps, len(self._files)

    def read(self, number: int) -> np.ndarray:
        file = self._files[number]
        try:
            data = np.fromfile(file, np.uint8)
        except OSError as error:
            raise self.broken(number, f"{file.name}: {error.strerror}") from None
        bgr = cv2.imdecode(data, cv2.IMREAD_COLOR) if data.size else None
        if bgr is None:
            raise self.broken(number, f"{file.name} is not an image")
        return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)


class Container(VideoSource):
    """Reads the best video stream of a local file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.packets: Iterator[av.Packet]
        self._open()
        try:
            self._choose_stream()
            self._read_first_frame()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def duration(self) -> Fraction:
        """Finds the end from the last packets themselves, which uses up `packets`."""
        self.seek(self.origin + int(min(self.claimed_seconds(), _MAX_SECONDS) / self.tick))
        for _ in self.packets:
            pass
        return super().duration()

    def claimed_seconds(self) -> Fraction:
        """Returns the duration in the header, which may be wrong."""
        if self.stream.duration:
            return self.stream.duration * self.tick
        return Fraction(self._file.duration, av.time_base) if self._file.duration else _MAX_SECONDS

    def rewind(self) -> None:
        """Opens the file again, since a seek cannot be trusted to reach the very first packet."""
        self.close()
        self._open()
        self._choose_stream()

    def seek(self, ticks: int) -> None:
        """Restarts `packets` at a keyframe shown no later than `ticks`, or else at the file's start."""
        back = 0
        while self.seekable and ticks - back > self.origin:
            try:
                self._file.seek(ticks - back, stream=self.stream)
                packets = self._whole_packets()
                key = next((packet for packet in packets if packet.is_keyframe), None)
            except (av.FFmpegError, VideoError):
                break
            if key is not None and not key.is_discard and time_of(key) <= ticks:
                self.packets = itertools.chain([key], packets)
                return
            # Seeks go by decoding time, and some formats land between keyframes.
            back = 4 * back or int(1 / self.tick) + 1
        self.rewind()

    def has_keyframe(self, after: int, until: int) -> bool:
        """Whether the file's index lists a keyframe between two times."""
        entries = self.stream.index_entries
        found = entries.search_timestamp(until)
        return found >= 0 and entries[found].timestamp > after

    def has_disposable_frames(self) -> bool:
        """Whether leaving out the frames that the codec calls non-reference changes no other frame."""
        if self.first_frame.interlaced_frame:
            return False  # The two fields of a frame may come as two packets.
        if self.codec.name == "hevc":
            # With several temporal layers, a higher one may refer to such a frame.
            header = self.codec.extradata or b""
            return len(header) > 21 and header[0] == 1 and header[21] >> 3 & 7 == 1
        return self.codec.name in ("h264", "mpeg2video")

    def _open(self) -> None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            raise VideoError(f"{self.path}: absent") from None
        except (OSError, ValueError) as error:
            raise VideoError(f"{self.path}: cannot be read: {error}") from None
        if not stat.S_ISREG(status.st_mode):
            raise VideoError(f"{self.path}: not a video, nor a regular file")
        if not status.st_size:
            raise VideoError(f"{self.path}: empty")
        self._size = status.st_size
        self.version = status.st_size, status.st_mtime_ns
        """It changes when the file is written again."""
        self.joins: list[tuple[int, int]] = []
        """Each joined recording that has been read has its position in bytes, and the shift of its times."""
        try:
            self._file = open_local(self.path)
        except av.FFmpegError as error:
            cause = "cannot be read" if isinstance(error, OSError) else "not a video, or cut off"
            raise VideoError(f"{self.path}: {cause}: {error.strerror}") from None

    def _choose_stream(self) -> None:
        form = self._file.format
        if form.name in _NOT_VIDEOS or form.name.endswith("_pipe"):
            raise VideoError(f"{self.path}: not a video: it reads as {form.long_name}")
        videos = [stream for stream in self._file.streams.video if not stream.disposition & Disposition.attached_pic]
        if not videos:
            raise VideoError(f"{self.path}: no video stream")
        best = self._file.streams.best("video")
        self.stream = next((stream for stream in videos if stream is best), videos[0])
        if self.stream.codec_context is None or not self.stream.time_base:
            raise VideoError(f"{self.path}: its video codec is not supported")
        discard_other_streams(self._file, self.stream)
        self.codec = self.stream.codec_context
        # Workers already fill the cores, and frame threads would apply `skip_frame` to the wrong packets.
        self.codec.thread_count = 1
        self.tick = Fraction(self.stream.time_base.numerator, self.stream.time_base.denominator)
        guessed = form.name in _DECODE_ORDER_FORMATS and self.codec.has_b_frames
        self.has_timestamps = not guessed and av.format.Flags.no_timestamps not in av.format.Flags(form.flags)
        """Whether packets say when they are shown. If not, the nth frame takes the nth packet's time."""
        self.seekable = self.has_timestamps and not is_broadcast(self._file)
        self.packets = self._whole_packets()

    def _read_first_frame(self) -> None:
        """Only the decoder knows which frame comes first: an edit or a cut may hide the first packets."""
        head: list[av.Packet] = []
        cause = "no frame can be decoded"
        for packet in itertools.chain(itertools.islice(self.packets, _MAX_LEADING_PACKETS), [None]):
            if packet is not None:
                head.append(packet)
            try:
                if frames := self.codec.decode(packet):
                    break
            except av.FFmpegError as error:
                cause = error.strerror or cause
        else:
            raise self.broken(self.origin, cause)
        self.first_frame = frames[0]
        self.origin = time_of(frames[0] if self.has_timestamps else head[0])
        self.codec.flush_buffers()
        self.packets = itertools.chain(head, self.packets)

    def _whole_packets(self) -> Iterator[av.Packet]:
        """Yields whole packets, and raises where the file is cut off.

        It stays one behind, as a cut may have spoilt the last, and a decoder does not always notice.
        """
        for packet, following in itertools.pairwise(itertools.chain(self._timed_packets(), [None])):
            assert packet is not None
            at_end = following is None or not any(memoryview(following))
            if at_end and self._is_cut_off(packet if following is None else following):
                raise self.broken(self.end, "the file is cut off")
            yield packet

    def _timed_packets(self) -> Iterator[av.Packet]:
        """Gives every packet a time, and keeps `end` up to date."""
        rate = self.stream.guessed_rate or self.stream.average_rate or Fraction(25)
        nominal_duration = max(1, round(rate.denominator / (rate.numerator * self.tick)))
        clock, shift, latest, last_dts = 0, 0, None, None
        try:
            for packet in self._file.demux(self.stream):
                if not packet.size:
                    continue
                if packet.pts is None or not self.has_timestamps:
                    stalled = packet.dts is None or (latest is not None and packet.dts <= latest)
                    packet.pts = clock if stalled else packet.dts or 0
                elif not self.seekable:
                    if last_dts and packet.dts is not None and packet.dts < last_dts - JOIN_SECONDS / self.tick:
                        shift = self.end - packet.pts
                        self.joins.append((packet.pos or 0, shift))
                    packet.pts += shift
                clock, last_dts = packet.pts + (packet.duration or nominal_duration), packet.dts
                if not packet.is_discard and (latest is None or packet.pts > latest):
                    latest, self.end = packet.pts, clock
                yield packet
        except av.FFmpegError as error:
            raise self.broken(self.end, error.strerror) from None

    def _is_cut_off(self, last: av.Packet) -> bool:
        """This goes by missing bytes, because an intact file may well overstate its duration."""
        entries = self.stream.index_entries
        if len(entries) and (entry := entries[len(entries) - 1]).pos + entry.size > self._size:
            return True
        try:
            with self.path.open("rb") as file:
                head = file.read(256)
                file.seek(max(0, self._size - 4096))
                tail = file.read()
        except OSError as error:
            raise self.broken(self.end, error.strerror) from None
        if last.is_corrupt or _declared_size(head) > self._size:
            return True
        # An unfinished download may have its full size, and zeros for what never came.
        if any(tail) or self.codec.name == "rawvideo":
            return False
        is_short = self._file.duration is not None and self.claimed_seconds() > self.end * self.tick + 1
        return is_short or not any(bytes(last))


def open_source(path: Path, source_fps: Fraction | None) -> Container | ImageFolder:
    try:
        return ImageFolder(path, source_fps) if path.is_dir() else Container(path)
    except OSError as error:
        raise VideoError(f"{path}: cannot be read: {error.strerror}") from None


def open_local(path: Path) -> av.container.InputContainer:
    """The prefix keeps a name from being read as a URL, and the list keeps a playlist off the network."""
    return av.open(f"file:{path.absolute()}", container_options={"protocol_whitelist": "file"}, **_LENIENT_TAGS)


def discard_other_streams(file: av.container.InputContainer, wanted: av.stream.Stream | None) -> None:
    for stream in file.streams:
        if stream is not wanted:
            stream.discard = Discard.all


def is_broadcast(file: av.container.Container) -> bool:
    """In a broadcast format the times may start again, so a seek could land in any of its parts."""
    return av.format.Flags.ts_discont in av.format.Flags(file.format.flags)


def time_of(item: av.Packet | av.VideoFrame) -> int:
    return item.pts or 0


def _natural_order(file: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", file.stem.casefold())
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], file.name


def _declared_size(head: bytes) -> int:
    """Returns the size that an AVI or Matroska file's first bytes promise, or 0 if they promise none."""
    if head.startswith(b"RIFF"):
        size = int.from_bytes(head[4:8], "little")
        return 0 if size == 0xFFFFFFFF else size
    segment = head.find(b"\x18\x53\x80\x67") if head.startswith(b"\x1a\x45\xdf\xa3") else -1
    if not 0 <= segment < len(head) - 12:
        return 0
    start = segment + 4
    width = 9 - head[start].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(head[start : start + width], "big") & unknown
    return 0 if size == unknown else start + width + size
