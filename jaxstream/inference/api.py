"""The model that `jaxstream.load` gives."""

from collections.abc import Sequence
from contextlib import closing
from os import PathLike
from typing import overload

from jaxstream.inference.loading import LoadedModel
from jaxstream.inference.results import Thumbnails, WatchResult
from jaxstream.inference.session import Session
from jaxstream.inference.settings import check_queries, describe
from jaxstream.inference.watching import Messages, frame_results, note_late_messages, open_video


class Model(LoadedModel):
    @overload
    def watch(self, video: str | PathLike, query: str, *, messages: Messages = ()) -> WatchResult: ...

    @overload
    def watch(self, video: str | PathLike, query: list[str], *, messages: Messages = ()) -> list[WatchResult]: ...

    def watch(
        self, video: str | PathLike, query: str | Sequence[str], *, messages: Messages = ()
    ) -> WatchResult | list[WatchResult]:
        """Watches a file to its end, or a URL or a camera until it ends or you interrupt it.

        A list of queries shares one pass over the video, and gives a list of results. `messages` are what the user
        says later, each as (seconds, text).
        """
        queries = check_queries(query)
        self.dialogue(messages)  # This checks them before any video is opened.
        file, thumbnails = open_video(video), Thumbnails()
        results = [WatchResult(one, self.usage, file, thumbnails) for one in queries]
        try:
            with closing(frame_results(self, file or str(video), queries, messages, thumbnails)) as frames:
                for number, frame in frames:
                    results[number].add(frame)
        except KeyboardInterrupt:
            if file or not all(results):
                raise
        note_late_messages(messages, results[0].times[-1])
        return results[0] if isinstance(query, str) else results

    def session(self, query: str | Sequence[str]) -> Session:
        """Starts a live stream whose frames you push yourself, for one query or a list of them."""
        return Session(self, *check_queries(query))

    def __repr__(self) -> str:
        return "\n  ".join([f"jaxstream.Model on {self.device}, in {self.dtype}", *describe(self.usage, self.settings)])
