"""How long steps tell a listener where they are. Without a listener the library is silent."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
Listener = Callable[[str, float, float], None]
"""Called with a step's label, the work done and the total. The two are equal when the step ends."""

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send the progress of every call made inside the block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def advance(label: str, done: float, total: float) -> None:
    if listener := _listener.get():
        listener(label, done, total)


def track(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    try:
        for done, item in enumerate(items):
            advance(label, done, total)
            yield item
    finally:
        advance(label, total, total)
