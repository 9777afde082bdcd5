"""The two ways a command fails on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class QsurgeonError(Exception):
    """A failure whose message names the thing, the cause and the way out."""


class Refused(QsurgeonError):
    """The input cannot be used. The command line exits with status 2."""


class CheckFailed(QsurgeonError):
    """A step changed what the model computes. The command line exits with status 1."""


def suggestion(name: str, valid: Iterable[str]) -> str:
    """A sentence to append to a message about a mistyped name; empty if nothing is near."""
    near = get_close_matches(name, list(valid), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
