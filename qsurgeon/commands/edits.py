"""The recipes one step away from a given one, which `search` tries."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any, Literal, get_args, get_origin, get_type_hints

from qsurgeon.errors import Refused
from qsurgeon.passes import Pass, available, find
from qsurgeon.pipeline import TUNING

Passes = tuple[Pass, ...]
FACTOR = 4
INSTEAD = {"detach_decode": ("split_concat", "normalize_boxes")}
"""Another cure for the same fault."""


def edits(passes: Passes) -> Iterator[tuple[str, Passes]]:
    """Each edit's name and result. Later passes come first, since all before them is already done.

    No approximate pass is added: what those trade away is for the user to decide.
    """
    for index, rewrite in reversed(list(enumerate(passes))):
        before, after = passes[:index], passes[index + 1 :]
        yield f"without {rewrite.name}", (*before, *after)
        for name, other in _variations(rewrite):
            yield f"{rewrite.name} {name}", (*before, other, *after)
        if names := INSTEAD.get(rewrite.name):
            yield f"{' and '.join(names)} for {rewrite.name}", (*before, *(find(n)() for n in names), *after)
    present = [rewrite.name for rewrite in passes]
    place = next((index for index, name in enumerate(present) if name in TUNING), len(passes))
    for name, kind in available().items():
        if kind.exact and name not in present and (added := _make(kind)):
            yield f"with {name}", (*passes[:place], added, *passes[place:])


def _variations(rewrite: Pass) -> Iterator[tuple[str, Pass]]:
    hints = get_type_hints(type(rewrite))
    for option in (field.name for field in fields(rewrite) if field.init):
        value, hint = getattr(rewrite, option), hints[option]
        others: list[Any] = []
        if isinstance(value, bool):
            others = [not value]
        elif get_origin(hint) is Literal:
            others = list(get_args(hint))
        elif isinstance(value, int | float):
            others = [value // FACTOR if hint is int else value / FACTOR, value * FACTOR]
        for other in others:
            if other != value and (made := _make(replace, rewrite, **{option: other})):
                yield f"{option}={other}", made


def _make(build: Any, *args: Any, **options: Any) -> Pass | None:
    """None if the pass rejects these options, or needs some that have no default."""
    try:
        return build(*args, **options)
    except (Refused, ValueError, TypeError):
        return None
