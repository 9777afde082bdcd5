"""Reading .npy and .npz files a row at a time, and fitting arrays to a model's inputs."""

import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from qsurgeon.data.images import listing
from qsurgeon.data.spool import ArrayFile
from qsurgeon.errors import Refused
from qsurgeon.graph.ir import Array, Graph, Shape
from qsurgeon.graph.runtime import Tensors


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise Refused(
            f"Cannot read '{path}': {error}. Save it again with numpy.save or numpy.savez, as numbers."
        ) from error


class NpyRows:
    """The rows of a .npy file along axis 0."""

    def __init__(self, path: Path) -> None:
        with reading(path):
            mapped = npy.open_memmap(path, "r")  # checks the header and the length, and reads no values
            self._file = ArrayFile(path.open("rb"))
        self._mapped, self.shape = mapped, mapped.shape

    def __getitem__(self, index: int) -> Array:
        mapped = self._mapped
        if not mapped.flags.c_contiguous:  # in Fortran order a row is spread over the whole file
            return np.array(mapped[index])
        size = math.prod(self.shape[1:]) * mapped.itemsize
        return self._file.read(mapped.offset + index * size, self.shape[1:], mapped.dtype)


def npz_rows(path: Path, graph: Graph) -> Iterator[Tensors]:
    """A compressed member can only be read from its start, so the rows come in order."""
    with reading(path), zipfile.ZipFile(path) as archive, ExitStack() as stack:
        members = by_input({n.removesuffix(".npy"): n for n in archive.namelist()}, graph, f"'{path}'")
        opened = {name: _rows(stack.enter_context(archive.open(n))) for name, n in members.items()}
        count_rows({name: shape for name, (shape, _) in opened.items()}, graph, f"'{path}'")
        for values in zip(*(rows for _, rows in opened.values()), strict=True):
            yield dict(zip(opened, values, strict=True))


def _rows(file: IO[bytes]) -> tuple[Shape, Iterable[Array]]:
    header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = header(file)
    if fortran or dtype.hasobject or not shape:
        file.seek(0)
        return shape, npy.read_array(file, allow_pickle=False)
    size = math.prod(shape[1:]) * dtype.itemsize
    return shape, (np.frombuffer(file.read(size), dtype).reshape(shape[1:]) for _ in range(shape[0]))


def by_input(values: dict[str, Any], graph: Graph, where: str) -> dict[str, Any]:
    """The values that the model's inputs take, in their order. A lone value needs no name."""
    if len(values) == len(graph.inputs) == 1:
        return dict(zip(graph.inputs, values.values(), strict=True))
    if missing := [name for name in graph.inputs if name not in values]:
        raise Refused(
            f"{where} has no array for the input {listing(missing)}; it has {listing(values) or 'none'}. "
            "Give a .npz file or a dict with one array per input name."
        )
    return {name: values[name] for name in graph.inputs}


def count_rows(shapes: dict[str, Shape], graph: Graph, where: str) -> int:
    """How many samples arrays of these shapes hold along axis 0."""
    for name, shape in shapes.items():
        wanted = graph.shape(name)
        if not shape or shape[1:] not in (wanted, wanted[1:]):
            expected = ", ".join(map(str, ("N", *wanted[1:])))
            swapped = (
                len(shape) > 3 and sorted(shape[-3:]) == sorted(wanted[-3:]) and shape[-3:] != wanted[-3:]
            )
            order = "(0, 3, 1, 2)" if shape[-1:] == wanted[-3:-2] else "(0, 2, 3, 1)"
            fix = (
                f"Its channels are on the wrong axis: apply transpose{order}."
                if swapped
                else "Give preprocessed samples along axis 0, or set the model's size with --input-shape."
            )
            raise Refused(f"{where} has shape {shape}, but input '{name}' needs ({expected}). {fix}")
    counts = {name: shape[0] for name, shape in shapes.items()}
    if len(set(counts.values())) > 1:
        raise Refused(f"{where} has a different number of samples for each input: {counts}. Make them equal.")
    return next(iter(counts.values()))


def cast(row: Tensors, graph: Graph, where: str) -> Tensors:
    """The values in the inputs' own types, provided that this loses no more than float precision."""
    result = {}
    for name, value in row.items():
        dtype = graph.types[name].dtype
        if value.dtype.kind not in "fiub":
            raise Refused(f"{where} holds {value.dtype} for input '{name}'. Give numbers.")
        with np.errstate(over="ignore", invalid="ignore"):
            result[name] = np.asarray(value, dtype, order="C")
        if dtype.kind != "f" and value.dtype != dtype and not np.array_equal(result[name], value):
            raise Refused(
                f"{where} has values in {value.min():.4g}..{value.max():.4g} that the {dtype} input "
                f"'{name}' cannot hold. Give it whole numbers, such as raw pixels."
            )
    return result
