"""A set of model inputs, read one at a time."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, overload

import numpy as np

from qsurgeon.data.images import Canvas, InputSpec, Placement
from qsurgeon.data.spool import as_bytes
from qsurgeon.data.subsets import spaced
from qsurgeon.errors import Refused
from qsurgeon.graph.ir import Shape
from qsurgeon.graph.runtime import Tensors

HELD_BACK = 0.25


class Entry(NamedTuple):
    """What is known of a sample without reading it."""

    position: int
    """In the source, whatever subset the sample is now part of."""
    digest: bytes
    file: Path | None = None
    placement: Placement | None = None


@dataclass(frozen=True, eq=False)
class Samples(Sequence[Tensors]):
    """Each item is one whole feed for the model. Items can be read in any order, from any thread."""

    read: Callable[[int], Tensors] = field(repr=False)
    """The stored form of the sample at a position: resized pixels for a file, else values."""
    entries: Sequence[Entry] = field(repr=False)
    origin: Sequence[Entry] = field(repr=False)
    """The entries of the whole source."""
    shapes: dict[str, Shape]
    canvas: Canvas | None = None
    spec: InputSpec | None = None

    @classmethod
    def of(cls, feeds: Sequence[Tensors]) -> Samples:
        """Feeds that are already what the model takes."""
        if isinstance(feeds, Samples):
            return feeds
        entries = [Entry(position, digest_of(feed)) for position, feed in enumerate(feeds)]
        first = feeds[0] if feeds else {}
        shapes = {name: value.shape for name, value in first.items()}
        canvas = Canvas.find(shapes, {name: value.dtype for name, value in first.items()})
        return cls(feeds.__getitem__, entries, entries, shapes, canvas)

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Tensors]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Tensors: ...
    @overload
    def __getitem__(self, index: slice) -> Samples: ...
    def __getitem__(self, index: int | slice) -> Tensors | Samples:
        if isinstance(index, slice):
            return replace(self, entries=self.entries[index])
        entry = self.entries[index]
        stored = self.read(entry.position)
        if entry.file and self.canvas and self.spec:
            stored = {name: self.canvas.normalize(pixels, self.spec) for name, pixels in stored.items()}
        # A fixed batch is filled with copies, so that one sample stays one image with one label.
        return {
            name: value.reshape(shape) if value.size == np.prod(shape) else np.stack([value] * shape[0])
            for name, shape in self.shapes.items()
            for value in [stored[name]]
        }

    def subset(self, indices: Iterable[int]) -> Samples:
        return replace(self, entries=[self.entries[index] for index in indices])

    def at_most(self, count: int) -> Samples:
        return self.subset(spaced(len(self), count))

    def in_memory(self) -> Samples:
        """The same samples with no file behind them, to send to another machine."""
        rows = {entry.position: self.read(entry.position) for entry in self.entries}
        return replace(self, read=rows.__getitem__, origin=self.entries)

    def picture(self, index: int) -> np.ndarray | None:
        """What the model sees, as RGB rows and columns; None if it takes no image."""
        return self.canvas.picture(self[index][self.canvas.name], self.spec) if self.canvas else None

    @property
    def groups(self) -> list[int]:
        """A number for each sample, from 0 up, which identical samples share."""
        numbers: dict[bytes, int] = {}
        return [numbers.setdefault(entry.digest, len(numbers)) for entry in self.entries]

    @property
    def distinct(self) -> int:
        return len({entry.digest for entry in self.entries})

    @property
    def digest(self) -> str:
        """Equal for two sets only if they give the same tensors in the same order."""
        content = b"".join(entry.digest for entry in self.entries)
        return hashlib.sha256(content + repr((self.shapes, self.spec)).encode()).hexdigest()


def digest_of(tensors: Tensors) -> bytes:
    state = hashlib.sha256()
    for value in tensors.values():
        state.update(as_bytes(value))
    return state.digest()[:16]


def hold_back(samples: Sequence[Tensors]) -> tuple[Samples, Samples]:
    """Samples to fit on, and a quarter to judge on. Copies of one sample stay on one side."""
    samples = Samples.of(samples)
    count, groups = samples.distinct, samples.groups
    if count < 2:
        raise Refused(
            f"The calibration set has {count} distinct sample(s), so none can be held back for scoring. "
            "Add samples, give an evaluation set with --eval, or pass --no-score."
        )
    # At random, since a regular stride could follow a pattern in the order, such as alternating classes.
    held = set(np.random.default_rng(0).permutation(count)[: max(1, round(count * HELD_BACK))].tolist())
    return (
        samples.subset(index for index, group in enumerate(groups) if group not in held),
        samples.subset(index for index, group in enumerate(groups) if group in held),
    )
