"""Holds the wordings that surround annotations, and the draws that choose among them."""

import hashlib

from jaxstream.config import Prompts
from jaxstream.errors import UserError

QUERY = "{query}"
BARE_ONE_IN = 6

INSTRUCTIONS = (
    "Narrate this video as it plays.",
    "Tell me what happens, one short sentence at a time.",
    "Give a brief running commentary.",
    "Each time something new happens, say what it is.",
    "Keep me posted on what is going on. Be brief.",
    "Caption each event once you have seen it.",
    "I cannot look at the screen. Talk me through the video.",
    "Follow along and name each step.",
    "Report the action live, in plain words.",
    "Watch with me and sum up every scene.",
)

QUERY_WORDINGS = (
    "Find the moments that match: {query}",
    'Watch for "{query}".',
    'Let me know when "{query}" is on screen.',
    "Mark every stretch that fits this description: {query}",
    'I am looking for "{query}". When does it come up?',
    'Score each frame by how well it shows "{query}".',
    "Keep an eye out for this: {query}",
    'Pick out the footage of "{query}".',
    'When should I watch if I only care about "{query}"?',
    "Flag whatever has to do with the following: {query}",
)


def draw(*key: object) -> int:
    """Returns a 64-bit random number that depends on the key alone, so no example's draws move another's."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest())


class Wordings:
    """Holds the run's instructions and query wordings, which are the config's or else those above."""

    def __init__(self, prompts: Prompts) -> None:
        self._instructions = INSTRUCTIONS if prompts.instructions is None else prompts.instructions
        self._wordings = QUERY_WORDINGS if prompts.query_wordings is None else prompts.query_wordings
        if not self._instructions:
            raise UserError("prompts.instructions is empty; give at least one")
        if not self._wordings:
            raise UserError(f'prompts.query_wordings is empty; for bare queries give ["{QUERY}"]')
        for wording in self._wordings:
            if QUERY not in wording:
                raise UserError(f"prompts.query_wordings: {wording!r} has no {QUERY} for the query's place")

    def instruction(self, number: int) -> str:
        return self._instructions[number % len(self._instructions)]

    def query(self, query: str, number: int) -> str:
        choice, worded = divmod(number, BARE_ONE_IN)
        return self._wordings[choice % len(self._wordings)].replace(QUERY, query) if worded else query
