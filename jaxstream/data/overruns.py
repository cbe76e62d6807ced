"""Finds the items of a sheet that cannot be scored, by the rule that keeps them out of training."""

from collections.abc import Mapping
from fractions import Fraction

from jaxstream.config import Prompts, exact
from jaxstream.data.annotations.item import Item
from jaxstream.data.annotations.plain_layout import ALSO_AS_HOURS, AS_HOURS, PAST_THE_END, check_times
from jaxstream.data.annotations.timeline import Timeline, Unusable
from jaxstream.data.losses import Loss
from jaxstream.data.prompts import Wordings


def overruns(watched: Mapping[Item, tuple[float, Fraction]]) -> dict[Item, Loss]:
    """The items with a time past their video's end. `watched` has each one's duration and frame rate."""
    found, wordings = {}, Wordings(Prompts())
    for item, (duration, fps) in watched.items():
        try:
            if item.places:
                check_times(item, Timeline("", "", exact(duration), fps, 0, wordings))
        except Unusable as cause:
            if str(cause) in (PAST_THE_END, AS_HOURS):
                found[item] = Loss(item.video or "", str(item.id), str(cause), cause.places)
    if any(loss.cause == AS_HOURS for loss in found.values()):
        for item in (item for item in watched if item.as_hours and item not in found):
            found[item] = Loss(item.video or "", str(item.id), ALSO_AS_HOURS, item.as_hours)
    return found
