"""One class per sample: from a CSV, a .npy, or the names of the images' folders."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

import numpy as np

from qsurgeon.data.arrays import reading
from qsurgeon.data.images import SUFFIXES, find_files, listing
from qsurgeon.data.labels import Labels, assign, number_classes, read_text
from qsurgeon.data.samples import Samples
from qsurgeon.errors import Refused

FILE_HEADERS = ("file", "filename", "filepath", "image", "imagename", "imagepath", "imageid", "path", "img")
LABEL_HEADERS = ("label", "labels", "classid", "classindex", "labelid", "class", "target", "category", "y")
WHOLE = re.compile(r"\+?(\d{1,9})(?:[.,]0+)?")


def read_classes(path: Path, samples: Samples, declared: Sequence[str] | None, count: int) -> Labels:
    files, values = _read(path)
    values = [normalize("NFC", value) for value in values]  # macOS decomposes accents in folder names
    if samples.entries[0].file and not any(files):
        raise Refused(f"'{path}' does not say which image each label is for. Give a CSV of file,label.")
    rows, warnings = assign(samples, files, path)
    found = sorted(set(values))
    whole = {value: int(match[1]) for value in found if (match := WHOLE.fullmatch(value))}
    names: Sequence[str] = declared or ()
    if len(whole) == len(found) and not set(found) <= set(names):
        numbers = whole
    elif whole and not declared and not path.is_dir():
        raise Refused(
            f"'{path}' mixes class numbers with {listing(v for v in found if v not in whole)}. "
            "Give every image a whole number from 0, or list the names in task.classes."
        )
    else:
        numbers = number_classes(found, declared, count, path)
        names = list(numbers)
    if unknown := [value for value in found if numbers.get(value, count) >= count]:
        raise Refused(
            f"'{path}' has the label {listing(unknown)}, which is not among the model's {count} classes. "
            "Number them from 0, or list their names in task.classes."
        )
    return Labels(lambda index: {"class": np.array(numbers[values[rows[index]]])}, names, warnings)


def class_folder(samples: Samples, count: int) -> Path | None:
    """The folder of the images, if they lie in one subfolder for each of `count` classes."""
    folders = {entry.file.parent for entry in samples.origin if entry.file}
    roots = {folder.parent for folder in folders}
    return roots.pop() if len(roots) == 1 and len(folders) == count else None


def _read(path: Path) -> tuple[list[str], list[str]]:
    if path.is_dir():
        files = [file.relative_to(path) for file in find_files(path)]
        if not files or any(len(file.parts) < 2 for file in files):
            raise Refused(f"To serve as labels, '{path}' must hold every image in its class's subfolder.")
        return [str(file) for file in files], [file.parts[0] for file in files]
    if path.suffix.lower() == ".npy":
        with reading(path):
            values = np.load(path, allow_pickle=False).reshape(-1)
        return [""] * len(values), [str(value) for value in values]
    if path.suffix.lower() == ".json":
        raise Refused(f"Classification cannot use '{path}'. Give a CSV of file,label, or class subfolders.")
    return _read_table(path)


def _cells(path: Path) -> list[tuple[int, list[str]]]:
    """The rows that hold something, with their line numbers, split by the separator most lines have."""
    text = read_text(path)
    lines = text.splitlines()
    votes = {mark: sum(mark in line for line in lines) for mark in "\t;,|"}
    mark = max(votes, key=votes.__getitem__)
    if 2 * votes[mark] < sum(bool(line.strip()) for line in lines) and re.search(r"\.\w+ +\d+\s*$", text):
        mark = " "  # as in ImageNet's val.txt
    reader = csv.reader(io.StringIO(text), delimiter=mark, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise Refused(f"Line {reader.line_num} of '{path}' is not CSV: {error}. Save it again.") from error
    return [(line, row) for line, row in rows if any(row)]


def _column(row: list[str], headers: tuple[str, ...]) -> int | None:
    words = [re.sub(r"[\W_]", "", cell).lower() for cell in row]
    return next((words.index(header) for header in headers if header in words), None)


def _read_table(path: Path) -> tuple[list[str], list[str]]:
    rows = _cells(path)
    images = [(at, i) for at, (_, row) in enumerate(rows) for i, cell in enumerate(row) if _is_image(cell)]
    above = rows[: images[0][0]] if images else rows[:10]
    titles = [at for at, (_, row) in enumerate(above) if _column(row, LABEL_HEADERS) is not None]
    header = rows[titles[0]][1] if titles else []
    rows = [row for row in rows[titles[0] + 1 if titles else len(above) * bool(images) :] if row[1] != header]
    file = Counter(i for _, i in images).most_common(1)[0][0] if images else _column(header, FILE_HEADERS)
    label = _column(header, LABEL_HEADERS)
    if label is None:
        others = {i for _, row in rows for i, cell in enumerate(row) if cell and i != file}
        if len(others) != 1:
            raise Refused(f"Cannot tell which column of '{path}' is the class. Add the header file,label.")
        label = others.pop()
    pairs = []
    for line, row in rows:
        name, value = (row[i] if i is not None and i < len(row) else "" for i in (file, label))
        if row[0].startswith("#") and not _is_image(name):
            continue
        if not value or (file is not None and not name):
            raise Refused(f"Line {line} of '{path}' lacks a file or a label. Complete or remove it.")
        pairs.append((name, value))
    if file is not None:
        pairs = list(dict.fromkeys(pairs))
    return [name for name, _ in pairs], [value for _, value in pairs]


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)
