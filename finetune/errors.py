"""The one error that is the user's to fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """The input or the set-up is wrong. Shown as one message without a traceback; the exit status is 2."""


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """The end of a message about a name that doesn't exist: the nearest valid name, or else all of them."""
    names = list(valid)
    nearest = get_close_matches(wrong.lower(), names, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"use one of: {', '.join(names)}"
