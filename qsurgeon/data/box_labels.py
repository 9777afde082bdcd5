"""Boxes and keypoints: from COCO JSON, or a folder of YOLO text files."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from qsurgeon.data.images import Placement, find_files, listing
from qsurgeon.data.labels import BODY_SHARE, Labels, assign, number_classes, pair, read_text
from qsurgeon.data.samples import Entry, Samples
from qsurgeon.errors import Refused
from qsurgeon.graph.ir import Array
from qsurgeon.graph.runtime import Tensors

Id = Annotated[int | str, Field(union_mode="left_to_right")]


class Image(BaseModel):
    id: Id
    file_name: str
    width: FiniteFloat | None = None
    height: FiniteFloat | None = None


class Category(BaseModel):
    id: int
    name: str = ""


class Annotation(BaseModel):
    image_id: Id
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool | None = False
    area: FiniteFloat | None = None
    keypoints: list[FiniteFloat] | None = None


class Coco(BaseModel):
    images: list[Image]
    categories: list[Category]
    annotations: list[Annotation]


def read_coco(
    path: Path, samples: Samples, declared: Sequence[str] | None, count: int | None, keypoints: int, ids: bool
) -> Labels:
    """`ids` says that the model's class numbers are category ids; `keypoints` is 0 unless they count."""
    coco = _parse(path)
    rows, warnings = assign(samples, [image.file_name for image in coco.images], path)
    titles = {c.id: c.name or str(c.id) for c in sorted(coco.categories, key=lambda c: c.id)}
    if ids:
        numbers, names = (
            {i: i for i in titles},
            [titles.get(i, str(i)) for i in range(min(max(titles), 9999) + 1)],
        )
    else:
        by_name = number_classes(list(titles.values()), declared, count, path)
        names = list(declared or titles.values())
        numbers = {
            i: by_name[t] if declared else n for n, (i, t) in enumerate(titles.items()) if t in by_name
        }
        if absent := [name for name in names if name not in titles.values()]:
            warnings.append(f"'{path.name}' has no category {listing(absent)}, so those are not scored.")
    objects = defaultdict(list)
    for number, item in enumerate(coco.annotations):
        if item.category_id not in titles:
            raise Refused(
                f"Annotation {number} of '{path}' has category {item.category_id}. Add it to `categories`."
            )
        if item.category_id in numbers:
            objects[item.image_id].append(item)

    def truth(index: int) -> Tensors:
        image = coco.images[rows[index]]
        items = objects.get(image.id, [])
        boxes = np.array([item.bbox for item in items]).reshape(-1, 4)
        result = {
            "boxes": np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]),
            "classes": np.array([numbers[item.category_id] for item in items], int),
            "crowd": np.array([bool(item.iscrowd) for item in items], bool),
        }
        if keypoints:
            points = [item.keypoints or [0] * 3 * keypoints for item in items]
            if any(len(row) != 3 * keypoints for row in points):
                raise Refused(
                    f"'{image.file_name}' in '{path}' does not have {keypoints} keypoints for each object. "
                    "Set task.keypoints to their number."
                )
            result["keypoints"] = np.array(points).reshape(-1, keypoints, 3)
            result["areas"] = np.array([i.area or i.bbox[2] * i.bbox[3] * BODY_SHARE for i in items])
        return _placed(result, _placement(samples, samples.entries[index], image, path))

    return Labels(truth, names, warnings)


def _parse(path: Path) -> Coco:
    try:
        coco = Coco.model_validate(json.loads(path.read_bytes()))
    except (json.JSONDecodeError, UnicodeDecodeError, OSError, RecursionError) as error:
        raise Refused(
            f"'{path}' is not JSON in UTF-8: {error}. Boxes need COCO JSON or a folder of YOLO .txt files."
        ) from error
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the top level"
        raise Refused(
            f"'{path}' is not in COCO's form at {place}: {first['msg']}. "
            "It needs `images`, `categories` and `annotations`."
        ) from error
    if not coco.categories or len({image.id for image in coco.images}) < len(coco.images):
        raise Refused(f"'{path}' must list its categories, and give each image an id of its own.")
    return coco


def _placement(samples: Samples, entry: Entry, image: Image, path: Path) -> Placement:
    """From the pixels that the labels use, which may be those of a larger copy of the image."""
    size = (round(image.width), round(image.height)) if image.width and image.height else None
    if entry.placement:
        original, gain, offset = entry.placement
        x, y = np.multiply(gain, np.divide(original, size or original))
        return Placement(size or original, (x, y), offset)
    if size and samples.canvas and samples.spec:
        return samples.canvas.place(*size, samples.spec)
    if size and samples.canvas and size == samples.canvas.size[::-1]:
        return Placement(size, (1, 1), (0, 0))
    raise Refused(
        f"'{image.file_name}' in '{path}' is not the size of the model's input, and arrays do not say how "
        "it was resized. Give the image folder, or the recipe's `input` and each image's width and height."
    )


def _placed(truth: Tensors, placement: Placement) -> Tensors:
    _, gain, offset = placement
    truth["boxes"] = truth["boxes"] * np.tile(gain, 2) + np.tile(offset, 2)
    if "keypoints" in truth:
        truth["keypoints"] = truth["keypoints"] * (*gain, 1) + (*offset, 0)
        truth["gain"] = np.array(gain)
    return truth


def read_yolo(folder: Path, samples: Samples, count: int | None, keypoints: int, subset: bool) -> Labels:
    """An image with no file has no objects. With `subset`, classes past the model's are left out."""
    files = [file for file in find_files(folder, (".txt",)) if file.name != "classes.txt"]
    rows = pair(samples, [str(file.relative_to(folder)) for file in files], folder)
    if all(row is None for row in rows):
        raise Refused(
            f"No .txt file in '{folder}' is named after one of the images. YOLO labels need an image "
            "folder, and without --eval they must be those of the calibration images."
        )
    blank = rows.count(None)
    warnings = [f"{blank} image(s) have no file in '{folder.name}', so they count as empty."] * bool(blank)

    def truth(index: int) -> Tensors:
        row, placement = rows[index], samples.entries[index].placement
        assert placement
        table = np.empty((0, 5 + 3 * keypoints)) if row is None else _yolo_table(files[row], keypoints)
        if count and row is not None and not subset and (table[:, 0] >= count).any():
            raise Refused(
                f"'{files[row]}' has class {table[:, 0].max():.0f}, but the model has {count}. To score "
                f"only the first {count}, set `classes: {count}` in the task."
            )
        table = table[table[:, 0] < (count or np.inf)]
        centre, size = table[:, 1:3] * placement.original, table[:, 3:5] * placement.original
        result = {
            "boxes": np.hstack([centre - size / 2, centre + size / 2]),
            "classes": table[:, 0].astype(int),
            "crowd": np.zeros(len(table), bool),
        }
        if keypoints:
            result["keypoints"] = table[:, 5:].reshape(-1, keypoints, 3) * (*placement.original, 1)
            result["areas"] = size.prod(1) * BODY_SHARE
        return _placed(result, placement)

    return Labels(truth, (), warnings)


def _yolo_table(file: Path, keypoints: int) -> Array:
    rows = []
    for number, line in enumerate(read_text(file).splitlines(), 1):
        if words := line.partition("#")[0].split():
            try:
                rows.append(_yolo_row(np.array(words, float), keypoints))
            except ValueError:
                form = "class, centre x, centre y, width and height in 0..1"
                form += f", then {keypoints} keypoints" * bool(keypoints)
                raise Refused(f"Line {number} of '{file}' is '{line[:60]}'. It must be {form}.") from None
    return np.array(rows).reshape(-1, 5 + 3 * keypoints)


def _yolo_row(row: Array, keypoints: int) -> Array:
    box, rest = row[:5], row[5:]
    if len(row) < 5 or not np.isfinite(row).all() or row[0] < 0 or row[0] % 1 or np.abs(box[1:]).max() > 1.5:
        raise ValueError
    if keypoints:
        points = rest.reshape(keypoints, -1)
        if points.shape[1] == 2:
            points = np.column_stack([points, points.any(1)])
        return np.append(box, points.reshape(keypoints, 3))
    # A segmentation outline, unless every third number is a keypoint's visibility.
    if len(rest) >= 2 and len(rest) % 2 == 0 and not (len(rest) % 3 == 0 and (rest[2::3] % 1 == 0).all()):
        low, high = row[1:].reshape(-1, 2).min(0), row[1:].reshape(-1, 2).max(0)
        return np.array([row[0], *(low + high) / 2, *(high - low)])
    return box
