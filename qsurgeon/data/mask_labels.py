"""A class for each pixel: from a folder of PNG masks named after the images, or a .npy."""

import zlib
from pathlib import Path

import numpy as np

from qsurgeon.data.arrays import NpyRows
from qsurgeon.data.images import Placement, decode, find_files
from qsurgeon.data.labels import IGNORED, Labels, assign
from qsurgeon.data.samples import Samples
from qsurgeon.errors import Refused
from qsurgeon.graph.ir import Array, Shape
from qsurgeon.graph.runtime import Tensors


def read_masks(path: Path, samples: Samples, count: int | None = None) -> Labels:
    """255 marks a pixel that does not count, unless all masks hold only 0 and 255: then it is class 1.

    `count` is how many classes the model has, where its output shows that.
    """
    canvas = samples.canvas
    assert canvas
    files = find_files(path, (".png", ".bmp", ".tif", ".tiff")) if path.is_dir() else []
    array = NpyRows(path) if path.suffix.lower() == ".npy" else None
    if not files and not (array and len(_without_channel(array.shape[1:])) == 2):
        raise Refused(f"'{path}' holds no masks. Give a folder of PNG files, or a .npy of N x H x W classes.")
    names = [""] * array.shape[0] if array else [str(file.relative_to(path)) for file in files]
    rows, warnings = assign(samples, names, path)

    def read(row: int) -> Array:
        values = array[row] if array else _read_mask(files[row])
        if values.dtype.kind not in "biuf" or (values != np.floor(values)).any():
            raise Refused(
                f"The mask '{names[row] or row}' in '{path}' has values that are not whole numbers. "
                "Save class numbers, not scores."
            )
        plane = values.reshape(_without_channel(values.shape))
        return np.where(plane < 0, np.uint16(IGNORED), plane).astype(np.uint16)

    binary = all(np.isin(read(row), (0, 255)).all() for row in rows)

    def truth(index: int) -> Tensors:
        mask, placement = read(rows[index]), samples.entries[index].placement
        mask[mask == 255] = 1 if binary else IGNORED
        if count and (top := mask.max(initial=0, where=mask != IGNORED)) >= count:
            raise Refused(
                f"The mask '{names[rows[index]] or rows[index]}' in '{path}' has the value {top}, but the "
                f"model has {count} classes. Number them from 0, with 255 for pixels that do not count."
            )
        if placement is None and samples.spec:
            placement = canvas.place(mask.shape[1], mask.shape[0], samples.spec)
        elif placement is None and mask.shape == canvas.size:
            placement = Placement(canvas.size[::-1], (1, 1), (0, 0))
        elif placement is None:
            raise Refused(
                f"The masks in '{path}' are not the size of the model's input, and arrays do not say how "
                "the images were resized. Give the image folder, or the recipe's `input`."
            )
        return {"mask": canvas.paste(mask, placement, IGNORED, blend=False)[..., 0]}

    return Labels(truth, (), warnings)


def _read_mask(file: Path) -> Array:
    import cv2

    mask = decode(_without_palette(file.read_bytes()), cv2.IMREAD_UNCHANGED)
    if mask is None:
        raise Refused(f"The mask '{file}' is damaged. Replace it.")
    planes = np.atleast_3d(mask)[..., :3]
    if (planes != planes[..., :1]).any():
        raise Refused(f"The mask '{file}' is in colour. Save class numbers, as a greyscale or palette PNG.")
    return planes[..., 0]


def _without_channel(shape: Shape) -> Shape:
    """Frameworks keep a mask as an image of one channel, first or last."""
    if len(shape) == 3 and 1 in shape[::2]:
        return shape[1:] if shape[0] == 1 else shape[:2]
    return shape


def _without_palette(png: bytes) -> bytes:
    """OpenCV gives a palette's colours, and the classes are its indices: so make each colour its index."""
    if not png.startswith(b"\x89PNG") or png[25:26] != b"\x03":
        return png
    start = png.find(b"PLTE")
    size = int.from_bytes(png[start - 4 : start])
    chunk = b"PLTE" + bytes(index // 3 for index in range(min(size, 768)))
    return png[:start] + chunk + zlib.crc32(chunk).to_bytes(4) + png[start + size + 8 :]
