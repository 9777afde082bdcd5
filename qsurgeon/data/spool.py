"""Arrays kept on disk, so that memory does not grow with the number of samples."""

import tempfile
import threading
import weakref
from typing import IO, Any

import numpy as np

from qsurgeon.errors import Refused
from qsurgeon.graph.ir import Array, Shape
from qsurgeon.graph.runtime import Tensors


def as_bytes(value: Array) -> memoryview:
    """The array's own memory, if that is contiguous."""
    return np.ascontiguousarray(value).reshape(-1).view(np.uint8).data


class ArrayFile:
    """Reads arrays at any offset, from any thread. A memory map would keep what it read resident."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file: Any = file
        self._lock = threading.Lock()
        weakref.finalize(self, file.close)

    def read(self, offset: int, shape: Shape, dtype: np.dtype[Any]) -> Array:
        value = np.empty(shape, dtype)
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(as_bytes(value))
        return value


class Spool(ArrayFile):
    """A list of `Tensors` in a temporary file, which goes when the list does."""

    def __init__(self) -> None:
        super().__init__(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        self._records: list[dict[str, tuple[int, Shape, np.dtype[Any]]]] = []

    def append(self, tensors: Tensors) -> None:
        record = {}
        try:
            with self._lock:
                for name, value in tensors.items():
                    record[name] = (self._file.seek(0, 2), value.shape, value.dtype)
                    rest = as_bytes(value)
                    while len(rest):  # a write may stop short; `tofile` loses the error of a small one
                        rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise Refused(
                f"Cannot keep the samples in '{tempfile.gettempdir()}': {error}. "
                "Free some space there, or set TMPDIR to a larger disk."
            ) from error
        self._records.append(record)

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Tensors:
        return {name: self.read(*place) for name, place in self._records[index].items()}
