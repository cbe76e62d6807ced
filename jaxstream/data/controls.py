"""Validation examples with the wrong query, which show whether a model reads its query at all."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxstream.data.conversation import Conversation, Message


def with_shuffled_queries(examples: Sequence[Conversation], seed: int) -> list[Conversation]:
    """Each example that has a query, with its labels kept and the query of a random other of its data set."""
    asked: dict[str, list[Conversation]] = defaultdict(list)
    for example in examples:
        if example.query and isinstance(example.turns[0], Message):
            asked[example.dataset].append(example)
    random = np.random.default_rng(seed)
    controls = []
    for members in asked.values():
        for example in members:
            drawn = (members[number] for number in random.permutation(len(members)))
            if other := next((other for other in drawn if other.query != example.query), None):
                controls.append(replace(example, query=other.query, turns=(other.turns[0], *example.turns[1:])))
    return controls
