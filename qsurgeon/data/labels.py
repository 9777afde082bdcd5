"""Labels, whatever file they came from, and which sample each belongs to."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from qsurgeon.data.images import SUFFIXES, listing
from qsurgeon.data.samples import Samples
from qsurgeon.errors import Refused, suggestion
from qsurgeon.graph.runtime import Tensors

IGNORED = 65535
"""In a mask, a pixel that does not count."""
BODY_SHARE = 0.53
"""A body's usual area over its box's, for keypoint labels that give no area."""


@dataclass
class Labels:
    truth: Callable[[int], Tensors]
    """For the sample at an index, in the input's pixels and the model's class numbers."""
    names: Sequence[str] = ()
    """Of the model's classes, where the labels name them."""
    warnings: list[str] = field(default_factory=list)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise Refused(f"Cannot read the labels '{path}': {error}. Save them as UTF-8 text.") from error


def _key(name: str) -> tuple[str, ...]:
    """A file name from its end: as typed on any system, with or without its suffix."""
    path = PurePosixPath(unicodedata.normalize("NFC", name.strip().replace("\\", "/")))
    stem = path.stem if path.suffix.lower() in (*SUFFIXES, ".txt") else path.name
    return (stem, *path.parent.parts[::-1])


def pair(samples: Samples, names: Sequence[str], path: Path) -> list[int | None]:
    """For each image, the index of the name that means it. Folders decide only between equal names."""
    keys, candidates = [_key(name) for name in names], defaultdict(list)
    for index, key in enumerate(keys):
        for length in range(1, len(key) + 1):
            candidates[key[:length]].append(index)
    rows: list[int | None] = []
    owners: dict[int, Path] = {}
    for file in (entry.file for entry in samples.entries if entry.file):
        key = _key(str(file))
        found = next((candidates[key[:n]] for n in range(len(key), 0, -1) if key[:n] in candidates), [])
        if len(found) > 1:
            found = [i for i in found if names[i].strip().endswith(file.suffix)] or found
        if len(found) > 1:
            raise Refused(
                f"'{path}' has {len(found)} entries that could mean '{file}': "
                f"{listing(names[i] for i in found)}. Keep one, or give each its folder."
            )
        if found and owners.setdefault(found[0], file) != file:
            raise Refused(
                f"'{names[found[0]]}' in '{path}' could mean '{owners[found[0]]}' or '{file}'. "
                "Give each image its own entry, with its folder."
            )
        rows.append(found[0] if found else None)
    return rows


def assign(samples: Samples, names: Sequence[str], path: Path) -> tuple[list[int], list[str]]:
    """The index in `names` of every sample, and warnings. Arrays have no names, so they go by order."""
    spare = len(names) - len(samples.origin)
    if not samples.entries[0].file:
        if spare:
            raise Refused(
                f"'{path}' labels {len(names)} images, but the data has {len(samples.origin)} samples and "
                "no file names to pair them by. Give one label per sample, in order, or an image folder."
            )
        note = f"The samples have no file names, so they were paired with '{path.name}' in its order."
        return [entry.position for entry in samples.entries], [note] if any(names) else []
    rows = pair(samples, names, path)
    if missing := [entry.file for entry, row in zip(samples.entries, rows, strict=True) if row is None]:
        raise Refused(
            f"'{path}' has no entry for {listing(missing)}. Label or remove those images; "
            "without --eval, the labels must be those of the calibration images."
        )
    note = f"'{path.name}' also labels {spare} image(s) that are not in the folder; those are not scored."
    return [row for row in rows if row is not None], [note] if spare > 0 else []


def number_classes(
    found: Sequence[str], declared: Sequence[str] | None, count: int | None, path: Path
) -> dict[str, int]:
    """The model's number for each class name: by the task's list, else in the order of `found`."""
    if declared:
        if not set(declared) & set(found):
            raise Refused(
                f"None of task.classes ({listing(declared)}) is a class in '{path}', which has "
                f"{listing(found)}.{suggestion(declared[0], found)}"
            )
        return {name: number for number, name in enumerate(declared)}
    if count not in (None, len(found)):
        raise Refused(
            f"The model's outputs show {count} class(es) and '{path}' has {len(found)} ({listing(found)}), "
            "so they cannot be paired by order. Check the task, or list the model's classes in it, as in "
            f"`classes: [{', '.join(found[:2])}]`."
        )
    return {name: number for number, name in enumerate(found)}
