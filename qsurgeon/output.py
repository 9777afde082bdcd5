"""Writing results: whole or not at all, and never over a file that qsurgeon did not write."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qsurgeon.errors import Refused

FORMAT_VERSION = 1
"""Of manifest.json and report.json. It changes when a key is removed or changes its meaning."""
MANIFEST = "manifest.json"


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2, allow_nan=False) + "\n").encode()


def write_file(
    path: str | Path, content: bytes, *, replace: bool = False, inputs: Iterable[Path] = ()
) -> None:
    """Write one file. One that exists with other content is refused, unless `replace` is set."""
    path = Path(path)
    _spare_inputs([path], inputs)
    with _writing(path):
        if os.path.lexists(path) and not (path.is_file() and (replace or path.read_bytes() == content)):
            raise Refused(f"'{path}' already exists. Remove it, or choose another name with -o.")
        with _staging(path.parent) as stage:
            _store(stage / "new", content)
            os.replace(stage / "new", path)


def check_folder(folder: Path, command: str, names: Iterable[str], inputs: Iterable[Path] = ()) -> list[str]:
    """Refuse unless `command` may put `names` in the folder. Returns the earlier files that would go."""
    names = [*names, MANIFEST]
    with _writing(folder):
        nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise Refused(f"'{nearest}' is not a folder that can be written to. Choose another with -o.")
        ours = _written(folder, command)
    _spare_inputs([folder / name for name in (*names, *ours)], inputs)
    if foreign := [name for name in names if name not in ours and os.path.lexists(folder / name)]:
        raise Refused(
            f"'{folder}' holds {', '.join(foreign)}, which qsurgeon did not write or which changed since. "
            "Move that away, or choose another folder with -o."
        )
    return ours


def write_folder(
    folder: str | Path,
    command: str,
    files: Mapping[str, bytes],
    manifest: Mapping[str, Any],
    *,
    reserved: Iterable[str] = (),
    inputs: Iterable[Path] = (),
) -> None:
    """Replace the folder's earlier output with `files` and a manifest. Other files in it stay.

    A `reserved` name has a meaning even when absent, so no other file may hold it.
    """
    folder = Path(folder)
    earlier = check_folder(folder, command, dict.fromkeys([*files, *reserved]), inputs)
    head = {"generator": "qsurgeon", "format_version": FORMAT_VERSION, "command": command}
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    files = {**files, MANIFEST: json_bytes({**head, **manifest, "files": hashes})}
    exists = folder.is_dir()
    with _writing(folder), _staging(folder if exists else folder.parent) as stage:
        new, old = stage / "new", stage / "old"
        new.mkdir()
        old.mkdir()
        for name, content in files.items():
            _store(new / name, content)
        moves = [(folder / name, old / name) for name in earlier] + [(new / n, folder / n) for n in files]
        _move_all(moves if exists else [(new, folder)])


def _written(folder: Path, command: str) -> list[str]:
    """The files that an earlier run wrote here and that still have the content it gave them."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        generator, version, earlier = (manifest[key] for key in ("generator", "format_version", "command"))
        hashes = dict(manifest["files"])
    except (FileNotFoundError, IsADirectoryError, ValueError, KeyError, TypeError):
        return []
    if generator != "qsurgeon":
        return []
    if version != FORMAT_VERSION:
        raise Refused(
            f"'{folder}' was written by another version of qsurgeon. Choose another folder with -o."
        )
    if earlier != command:
        raise Refused(f"'{folder}' holds the output of `qsurgeon {earlier}`. Choose another folder with -o.")
    listed = [path for path in folder.iterdir() if path.name in hashes and path.is_file()]
    return [MANIFEST, *(path.name for path in listed if _sha256(path) == hashes[path.name])]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _spare_inputs(targets: list[Path], inputs: Iterable[Path]) -> None:
    for source in inputs:
        if source.exists() and any(target.exists() and target.samefile(source) for target in targets):
            raise Refused(f"The output would replace its own input '{source}'. Choose another place with -o.")


def _store(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())  # a full disk may show only here


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Rename each source to its target, or put everything back."""
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                os.replace(target, source)
        raise


@contextmanager
def _staging(parent: Path) -> Iterator[Path]:
    """A scratch folder on the same file system as the result, so that a rename finishes the job."""
    parent.mkdir(parents=True, exist_ok=True)
    stage = Path(tempfile.mkdtemp(prefix=".qsurgeon-", dir=parent))
    try:
        yield stage
    finally:
        shutil.rmtree(stage, ignore_errors=True)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refused(f"'{path}' cannot be written: {error.strerror}. Nothing there was changed.") from error
