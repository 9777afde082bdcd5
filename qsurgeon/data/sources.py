"""Opening whatever a user gives as data. Every sample is read and checked once, here."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from types import GeneratorType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from qsurgeon.data.arrays import NpyRows, by_input, cast, count_rows, npz_rows
from qsurgeon.data.images import SUFFIXES, Canvas, InputSpec, find_files, listing
from qsurgeon.data.samples import Entry, Samples, digest_of
from qsurgeon.data.spool import Spool
from qsurgeon.errors import Refused
from qsurgeon.graph.ir import Graph
from qsurgeon.graph.runtime import Tensors
from qsurgeon.parallel import imap
from qsurgeon.progress import track

Source = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any]
"""An image folder, a .npy or .npz file, arrays, or an iterable of samples or of image files."""

MOST_ITEMS = 100_000
"""From an iterable, which might never end."""

# A generator can be read once, so what it gave is kept for as long as its owner keeps the generator.
_drained: WeakKeyDictionary[Any, Samples] = WeakKeyDictionary()


def open_samples(source: Source, body: Graph, spec: InputSpec | None = None) -> Samples:
    if isinstance(source, str | os.PathLike):
        return _from_path(Path(source), body, spec)
    if isinstance(source, Samples) and source.shapes == _shapes(body):
        return source
    if isinstance(source, np.ndarray | Mapping):
        arrays = dict(source) if isinstance(source, Mapping) else {"": source}
        return _from_arrays({name: np.asarray(a) for name, a in arrays.items()}, body, spec, "The data")
    if not isinstance(source, Iterable):
        raise Refused(
            f"Cannot take samples from a {type(source).__name__}. Give a path, an array or an iterable."
        )
    if not isinstance(source, GeneratorType):
        return _from_iterable(source, body, spec)
    if source not in _drained:
        _drained[source] = _from_iterable(source, body, spec)
    known = _drained[source]
    if files := [entry.file for entry in known.entries if entry.file]:
        return (
            known if (known.spec, known.shapes) == (spec, _shapes(body)) else _from_files(files, body, spec)
        )
    return replace(known, spec=spec) if known.shapes == _shapes(body) else _from_iterable(known, body, spec)


def _from_path(path: Path, body: Graph, spec: InputSpec | None) -> Samples:
    suffix = path.suffix.lower()
    if not path.exists():
        raise Refused(f"The data '{path}' does not exist. Give an image folder, a .npy or a .npz file.")
    if path.is_dir():
        if files := find_files(path):
            return _from_files(files, body, spec)
        raise Refused(f"The folder '{path}' holds no images ({', '.join(SUFFIXES)}). Put some there.")
    if suffix == ".npy":
        return _from_arrays({path.name: NpyRows(path)}, body, spec, f"'{path}'")
    if suffix == ".npz":
        return _spooled(npz_rows(path, body), body, spec, f"'{path}'")
    if suffix in SUFFIXES:
        return _from_files([path], body, spec)
    raise Refused(f"Cannot take samples from '{path}'. Give an image folder, a .npy or a .npz file.")


def _from_files(files: list[Path], body: Graph, spec: InputSpec | None) -> Samples:
    canvas = Canvas.of(body)
    if canvas is None or len(body.inputs) > 1:
        raise Refused(
            f"Images can feed only a single input of 1 or 3 channels, and this model takes {_shapes(body)}. "
            "Give preprocessed arrays: a .npy, or a .npz with one array per input name."
        )
    if spec is None:
        raise Refused(
            f"'{files[0].parent}' holds images, but the recipe does not say how this model wants them. Add "
            "`input:` with resize, color, mean and std (`qsurgeon init MODEL` starts one), or give a .npy."
        )
    canvas.check(spec)
    spool, entries, unreadable = Spool(), list[Entry](), []
    loaded = track(imap(lambda file: canvas.load(file, spec), files), "Reading images", len(files))
    for result, file in zip(loaded, files, strict=True):
        if result is None:
            unreadable.append(file)
        else:
            row = {canvas.name: result[0]}
            entries.append(Entry(len(entries), digest_of(row), file, result[1]))
            spool.append(row)
    if unreadable:
        raise Refused(f"These images are missing or damaged: {listing(unreadable)}. Replace or remove them.")
    return Samples(spool.__getitem__, entries, entries, _shapes(body), canvas, spec)


def _from_arrays(arrays: dict[str, Any], body: Graph, spec: InputSpec | None, where: str) -> Samples:
    arrays = by_input(arrays, body, where)
    count = count_rows({name: array.shape for name, array in arrays.items()}, body, where)

    def read(index: int) -> Tensors:
        # A caller's array is copied, so that nothing can write to it; a file's row is new anyway.
        row = {name: np.array(a[index], copy=isinstance(a, np.ndarray)) for name, a in arrays.items()}
        return cast(row, body, f"Sample {index} of {_lower(where)}")

    return _checked(read, count, body, spec, where)


def _from_iterable(source: Iterable[Any], body: Graph, spec: InputSpec | None) -> Samples:
    items = _limited(source)
    first = next(items, None)
    items = chain([] if first is None else [first], items)
    if isinstance(first, str | os.PathLike):
        return _from_files([Path(item) for item in items], body, spec)
    rows = (row for number, item in enumerate(items) for row in _split(item, body, f"Item {number}"))
    return _spooled(rows, body, spec, "The iterable")


def _limited(source: Iterable[Any]) -> Iterator[Any]:
    for count, item in enumerate(source):
        if count == MOST_ITEMS:
            raise Refused(f"The iterable gave over {MOST_ITEMS} items. End it, as itertools.islice does.")
        yield item


def _split(item: Any, body: Graph, where: str) -> Iterator[Tensors]:
    """The samples in an item: an array, a dict or a list with one array per input, batched or not."""
    if isinstance(item, list | tuple) and all(hasattr(value, "shape") for value in item):
        if len(item) != len(body.inputs):
            raise Refused(
                f"{where} has {len(item)} arrays, but the model takes {listing(body.inputs)}. "
                "Yield only the inputs, without labels."
            )
        item = dict(zip(body.inputs, item, strict=True))
    values = by_input(dict(item) if isinstance(item, Mapping) else {"": item}, body, where)
    try:
        arrays = {name: np.asarray(value) for name, value in values.items()}
    except ValueError as error:
        raise Refused(f"{where} is not an array: {error} Yield only the model's inputs.") from error
    if all(value.shape in (body.shape(name), body.shape(name)[1:]) for name, value in arrays.items()):
        yield arrays
    else:
        for index in range(count_rows({name: value.shape for name, value in arrays.items()}, body, where)):
            yield {name: np.asarray(value[index]) for name, value in arrays.items()}


def _spooled(rows: Iterable[Tensors], body: Graph, spec: InputSpec | None, where: str) -> Samples:
    spool = Spool()
    for row in rows:
        spool.append(cast(row, body, f"Sample {len(spool)} of {_lower(where)}"))
    return _checked(spool.__getitem__, len(spool), body, spec, where)


def _checked(
    read: Callable[[int], Tensors], count: int, body: Graph, spec: InputSpec | None, where: str
) -> Samples:
    if not count:
        raise Refused(f"{where} holds no samples. Give at least one; an iterator can be read only once.")

    def entry(index: int) -> Entry:
        row = read(index)
        for name, value in row.items():
            if not np.isfinite(value).all():
                raise Refused(
                    f"Input '{name}' is NaN or infinite in sample {index} of {_lower(where)}. "
                    "Remove that sample, or fix the preprocessing."
                )
        return Entry(index, digest_of(row))

    canvas = Canvas.of(body)
    if canvas and spec:
        canvas.check(spec)
    entries = list(track(imap(entry, range(count)), "Reading samples", count))
    return Samples(read, entries, entries, _shapes(body), canvas, spec)


def _shapes(body: Graph) -> dict[str, tuple[int, ...]]:
    return {name: body.shape(name) for name in body.inputs}


def _lower(where: str) -> str:
    return where[0].lower() + where[1:]
