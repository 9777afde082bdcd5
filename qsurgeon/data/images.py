"""How an image file becomes a tensor."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from qsurgeon.errors import Refused
from qsurgeon.graph.ir import Array, Graph, Shape

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
Divisor = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class InputSpec(BaseModel):
    """How an image becomes a tensor: resized, then `(pixel - mean) / std`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    resize: Literal["stretch", "letterbox", "letterbox-corner", "center-crop"] = Field(
        default="stretch", description="How the image is fitted to the input's size."
    )
    pad: int = Field(default=114, ge=0, le=255, description="The grey level around a letterboxed image.")
    crop: float = Field(
        default=1.0, ge=0.1, le=1, description="The share of the shorter side that center-crop keeps."
    )
    color: Literal["rgb", "bgr"] = Field(default="rgb", description="The order of the channels.")
    mean: FiniteFloat | tuple[FiniteFloat, ...] = Field(
        default=0, description="On the 0..255 scale; one number, or one per channel in the order of `color`."
    )
    std: Divisor | tuple[Divisor, ...] = Field(default=1, description="Like `mean`; 255 gives 0..1.")


class Placement(NamedTuple):
    """Where an image lies in the model's input: `input = original * gain + offset`, each as (x, y)."""

    original: tuple[int, int]
    gain: tuple[float, float]
    offset: tuple[int, int]


@dataclass(frozen=True)
class Canvas:
    """A model input that takes an image."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    planar: bool
    """Whether channels come before height and width."""

    @classmethod
    def find(cls, shapes: dict[str, Shape], dtypes: dict[str, np.dtype[Any]]) -> "Canvas | None":
        for name, shape in shapes.items():
            if len(shape) in (3, 4) and (shape[-3] in (1, 3) or shape[-1] in (1, 3)):
                return cls(name, shape, dtypes[name], planar=shape[-3] in (1, 3))
        return None

    @classmethod
    def of(cls, graph: Graph) -> "Canvas | None":
        """The graph's first input with one or three channels."""
        names = graph.inputs
        return cls.find({n: graph.shape(n) for n in names}, {n: graph.types[n].dtype for n in names})

    @property
    def channels(self) -> int:
        return self.shape[-3 if self.planar else -1]

    @property
    def size(self) -> tuple[int, int]:
        """Height and width."""
        return (self.shape[-2], self.shape[-1]) if self.planar else (self.shape[-3], self.shape[-2])

    def check(self, spec: InputSpec) -> None:
        for key, value in (("mean", spec.mean), ("std", spec.std)):
            if np.size(value) not in (1, self.channels):
                raise Refused(
                    f"input.{key} has {np.size(value)} numbers, but '{self.name}' has {self.channels} "
                    "channel(s). Give one number, or one per channel."
                )
        if self.dtype.kind != "f" and (np.any(spec.mean) or np.any(np.not_equal(spec.std, 1))):
            raise Refused(
                f"Input '{self.name}' takes raw {self.dtype} pixels. Remove input.mean and input.std."
            )

    def place(self, width: int, height: int, spec: InputSpec) -> Placement:
        rows, columns = self.size
        x, y = columns / width, rows / height
        if spec.resize != "stretch":
            x = y = max(x, y) / spec.crop if spec.resize == "center-crop" else min(x, y)
        spare = (columns - round(width * x)) // 2, (rows - round(height * y)) // 2
        return Placement((width, height), (x, y), (0, 0) if spec.resize == "letterbox-corner" else spare)

    def paste(self, image: Array, placement: Placement, fill: int, *, blend: bool = True) -> Array:
        """The image at its place, as rows, columns and channels."""
        import cv2

        (rows, columns), (left, top) = self.size, placement.offset
        size = [max(1, round(n * gain)) for n, gain in zip(placement.original, placement.gain, strict=True)]
        resized = cv2.resize(
            image, size, interpolation=cv2.INTER_LINEAR if blend else cv2.INTER_NEAREST_EXACT
        )
        part = np.atleast_3d(resized)[max(-top, 0) : rows - top, max(-left, 0) : columns - left]
        result = np.full((rows, columns, part.shape[2]), fill, image.dtype)
        result[max(top, 0) :, max(left, 0) :][: part.shape[0], : part.shape[1]] = part
        return result

    def load(self, file: Path, spec: InputSpec) -> tuple[Array, Placement] | None:
        """The file as resized pixels in the input's layout; None if it is not a readable image."""
        import cv2

        image = decode(file.read_bytes(), cv2.IMREAD_COLOR) if file.is_file() else None
        if image is None:
            return None
        if self.channels == 1:
            image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
        placement = self.place(image.shape[1], image.shape[0], spec)
        pixels = self.paste(image, placement, spec.pad)[..., :: -1 if spec.color == "rgb" else 1]
        return np.ascontiguousarray(pixels.transpose(2, 0, 1) if self.planar else pixels), placement

    def normalize(self, pixels: Array, spec: InputSpec) -> Array:
        value = pixels.astype(self.dtype)
        mean, std = (self._per_channel(numbers) for numbers in (spec.mean, spec.std))
        if mean.any():
            value -= mean
        if (std != 1).any():
            value /= std
        return value

    def picture(self, tensor: Array, spec: InputSpec | None) -> Array:
        """The tensor as RGB pixels. Without a spec its values are stretched over 0..255."""
        value = tensor.reshape(-1, *self.shape[-3:])[0].astype(np.float32)
        if spec:
            value = value * self._per_channel(spec.std) + self._per_channel(spec.mean)
        else:
            value = (value - value.min()) * 255 / (np.ptp(value) or 1)
        value = value.transpose(1, 2, 0) if self.planar else value
        value = np.broadcast_to(value[..., :: -1 if spec and spec.color == "bgr" else 1], (*self.size, 3))
        return np.rint(value).clip(0, 255).astype(np.uint8, order="C")

    def _per_channel(self, numbers: float | tuple[float, ...]) -> Array:
        return np.array(numbers, np.float32).reshape((-1, 1, 1) if self.planar else -1)


def decode(content: bytes, flags: int) -> Array | None:
    import cv2

    try:
        return cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    except cv2.error:  # empty, or past OpenCV's limit on pixels
        return None


def find_files(folder: Path, suffixes: tuple[str, ...] = SUFFIXES) -> list[Path]:
    """The files at any depth, in order, without the hidden ones that file managers leave."""
    found, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        visible = (name for name in sorted(folders) if not name.startswith((".", "__MACOSX")))
        folders[:] = [name for name in visible if os.path.realpath(Path(parent, name)) not in seen]
        found += [Path(parent, n) for n in names if n.lower().endswith(suffixes) and not n.startswith(".")]
    return sorted(found)


def listing(names: Iterable[object], most: int = 5) -> str:
    """The first few names, for a message."""
    quoted = [f"'{name}'" for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if len(quoted) > most else "")
