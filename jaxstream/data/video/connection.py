"""Reads one connection to a camera or a URL, and tells whether the source has ended or only dropped.

A stated length or size does not prove a recording. A live playlist has a size, a relay passes on its input's length,
and some cameras promise a huge size. So a source has ended only when it has delivered what it stated.
"""

import math
import re
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urljoin

import av
import xxhash

from jaxstream.data.video.display import Picture, StreamDisplay, contradicts_ycgco

CAMERA = re.compile(r"(?:/dev/video|camera:)(.+)")
# The list lacks `file`, so that a remote playlist cannot name this machine's files.
_PROTOCOLS = "http,https,httpproxy,tcp,tls,udp,rtp,srtp,rtsp,rtsps,rtmp,rtmps,srt,crypto,data"
_NEVER_RECORDINGS = re.compile(r"(udp|s?rtp|srt)://", re.IGNORECASE)
_PLAYLISTS = {"hls", "dash"}
_SILENCE_SECONDS = 10.0
_SHORT_BY, _OVER_BY = 2, 1  # A whole recording may fall short of its stated length, or run over it, by these seconds.
_REMEMBERED_PACKETS = 20_000  # The last three segments of a live playlist, where a connection starts, hold fewer.
_MAX_PLAYLIST_BYTES = 16 << 20


class CutShort(Exception):
    """A recording lacks its end. The message is its stated length."""


@dataclass
class StreamHistory:
    """Remembers what earlier connections to a source gave, so that nothing is watched twice."""

    first_packet_hash: int | None = None
    playlist_hashes: deque[int] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_PACKETS))
    last_time: float = -math.inf
    """This is the source's own time for the last frame."""
    mistagged: bool = False

    def is_mistagged(self, frame: av.VideoFrame) -> bool:
        """A stream cannot be read ahead, so its YCgCo tag is believed until a frame contradicts it."""
        self.mistagged = self.mistagged or contradicts_ycgco(frame)
        return self.mistagged


class Connection:
    def __init__(self, source: str, history: StreamHistory) -> None:
        self._source, self._history = source, history
        self._file = file = _open(source)
        if not file.streams.video:
            file.close()
            raise ValueError("it has no video stream")
        self._stream = file.streams.best("video")
        form, has_size = file.format.name, (file.size or 0) > 0
        self.is_playlist = form in _PLAYLISTS
        self._holds_images, self._count = form == "image2" or form.endswith("_pipe"), 0
        may_end = not (CAMERA.fullmatch(source) or _NEVER_RECORDINGS.match(source))
        self._has_size = may_end and has_size and not self.is_playlist
        # A fragmented MP4 has no count of frames, and states the length of its first fragments.
        is_fragmented = "mp4" in form and not self._stream.frames
        self._length = file.duration / av.time_base if may_end and file.duration and not is_fragmented else None
        self._earliest, self._latest = math.inf, -math.inf
        self._broke = self._advanced = self._served_its_end = False
        self.resumes = False
        """Whether it began with frames that an earlier connection gave, so that the source's clock runs on."""

    def close(self) -> None:
        self._file.close()

    @property
    def is_snapshot(self) -> bool:
        """Whether it has given only one still image, which a camera replaces between requests."""
        return self._holds_images and self._count <= 1

    @property
    def is_recording(self) -> bool:
        """Whether it is a recording, as far as can be told before its end."""
        if self.is_snapshot:
            return False
        if self._has_size or self._length is None:
            return self._has_size
        return self.is_playlist or self._latest - self._earliest <= self._length + _OVER_BY

    def has_ended(self) -> bool:
        """Whether there is nothing to reconnect for. Call this once the pictures are used up."""
        if not self.is_recording:
            return False
        if self._length is None:
            return not self._broke
        if self._latest - self._earliest >= self._length - _SHORT_BY:
            return True
        if self.is_playlist:
            # Its segments may be shorter than it says. FFmpeg ends in the same way when they cannot be fetched.
            return self._served_its_end and not (self._advanced or self._broke) and _serves_its_end(self._source)
        if (self._has_size and not self._broke) or (self.resumes and not self._advanced):
            raise CutShort(f"{self._length:.1f} s")
        return False

    def pictures(self) -> Iterator[tuple[float, Picture]]:
        """Yields the new frames, each with the source's own time for it."""
        history, display = self._history, None
        seen, repeated, watched_until = set(history.playlist_hashes), set[int | None](), -math.inf
        if self.is_playlist and self.is_recording and history.last_time > -math.inf:
            self._served_its_end = _serves_its_end(self._source)
            watched_until = self._skip_to(history.last_time)
        for number, packet in enumerate(self._packets()):
            if packet is not None and (self.is_playlist or not number):
                digest = xxhash.xxh3_64_intdigest(bytes(packet), (packet.pts or 0) % 2**64)
                if self.is_playlist and digest in seen:
                    repeated.add(packet.pts)
                elif self.is_playlist:
                    history.playlist_hashes.append(digest)
                elif self.is_recording:
                    watched_until = history.last_time if digest == history.first_packet_hash else -math.inf
                    history.first_packet_hash = digest
            frames = []
            # A live stream loses packets, and recovers at its next keyframe.
            with suppress(av.InvalidDataError, av.EOFError):
                frames = self._stream.decode(packet)
            if display:
                display.update(packet)
            for frame in frames:
                display = display or StreamDisplay(self._stream, frame, history.is_mistagged)
                frame.time_base = self._stream.time_base  # The frames that are flushed from the decoder have none.
                stamp = time.monotonic() if frame.time is None else frame.time
                if stamp <= watched_until or frame.pts in repeated:
                    self.resumes = True
                    continue
                history.last_time, watched_until, self._advanced = stamp, -math.inf, True
                yield stamp, display.picture(frame)

    def _skip_to(self, stamp: float) -> float:
        """Skips the segments of a finished playlist that were watched. Returns the time up to which they were."""
        start = (self._file.start_time or 0) / av.time_base
        if not self._length or not start <= stamp <= start + self._length + _SHORT_BY:
            return -math.inf
        self._earliest, self._latest = start, stamp  # A seek into the last segment may give no packet.
        with suppress(av.FFmpegError):
            self._file.seek(int(stamp * av.time_base))
        return stamp

    def _packets(self) -> Iterator[av.Packet | None]:
        """Yields the video stream's packets, and then None, which flushes the decoder."""
        try:
            for packet in self._file.demux():
                if packet.pts is not None and packet.time_base:  # Sound may outlast the picture.
                    start, end = (float((packet.pts + x) * packet.time_base) for x in (0, packet.duration or 0))
                    self._earliest, self._latest = min(self._earliest, start), max(self._latest, end)
                if packet.stream is self._stream and packet.size:
                    self._count += 1
                    yield packet
        except av.FFmpegError:
            self._broke = True
        yield None


def _serves_its_end(url: str, depth: int = 2) -> bool:
    """Whether the last segment of an HLS playlist can be fetched now. A master playlist is followed to a variant."""
    body = bytearray()
    options = {"protocol_whitelist": _PROTOCOLS}
    try:
        with av.open(url, format="data", container_options=options, timeout=_SILENCE_SECONDS) as file:
            for packet in file.demux():
                body += bytes(packet)
                if not b"#EXTM3U".startswith(body[:7]):
                    return depth < 2
                if len(body) > _MAX_PLAYLIST_BYTES:
                    return False
        lines = (line.strip() for line in body.decode(errors="replace").splitlines())
        names = [line for line in lines if line and not line.startswith("#")]
        return bool(names and depth) and _serves_its_end(urljoin(url, names[-1]), depth - 1)
    except (av.FFmpegError, ValueError):
        return False


def _open(source: str) -> Any:
    if camera := CAMERA.fullmatch(source):
        name = camera[1]
        if sys.platform == "darwin":
            return av.open(name, format="avfoundation", options={"framerate": "30"})
        if sys.platform == "win32":
            return av.open(f"video={name}", format="dshow")
        return av.open(f"/dev/video{name}", format="v4l2")
    # What FFmpeg reads to learn the format is delay that the stream starts with.
    options = {"protocol_whitelist": _PROTOCOLS, "analyzeduration": "500000"}
    # With a kept-alive connection, the FFmpeg of PyAV 19 aborts the process when HLS segments cannot be fetched.
    options["http_persistent"] = "0"
    if source.lower().startswith("rtsp"):
        options["rtsp_flags"] = "prefer_tcp"
    return av.open(source, container_options=options, timeout=_SILENCE_SECONDS)
