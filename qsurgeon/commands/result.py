"""What the commands return."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from qsurgeon.errors import Refused
from qsurgeon.output import FORMAT_VERSION, check_folder, json_bytes, write_file, write_folder
from qsurgeon.report.page import render

REPORTS = ("report.json", "report.html")


class Result(ABC):
    """A command's findings and files. Nothing is written until `save`."""

    command: ClassVar[str]
    reserved: ClassVar[tuple[str, ...]] = ()
    """The names that `files` may use."""
    inputs: Sequence[Path] = ()
    """The files that were read, which saving must not replace."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """The findings as plain JSON. The terminal tables and the page are drawn from them."""

    def files(self) -> dict[str, bytes]:
        """The files to save besides the reports."""
        return {}

    def manifest(self) -> dict[str, Any]:
        """What manifest.json holds besides the list of files."""
        return {}

    def figures(self) -> dict[str, Any]:
        """What only the page shows, being too bulky for report.json."""
        return {}

    @property
    def failures(self) -> list[str]:
        """Each check or threshold that failed."""
        return []

    @property
    def ok(self) -> bool:
        return not self.failures

    @property
    def report(self) -> dict[str, Any]:
        """The content of report.json."""
        head = {"format_version": FORMAT_VERSION, "command": self.command}
        return {**head, **self.to_json(), "failures": self.failures}

    @classmethod
    def check_output(cls, folder: str | Path | None, inputs: Sequence[Path] = ()) -> None:
        """Refuse now, rather than after the work, a folder that `save` would refuse."""
        if folder is not None:
            check_folder(Path(folder), cls.command, (*cls.reserved, *REPORTS), inputs)

    def save(self, folder: str | Path) -> Path:
        """Write the files, report.json, report.html and manifest.json: all of them or none."""
        report = self.report
        pages = json_bytes(report), render(report, self.figures()).encode()
        files = {**self.files(), **dict(zip(REPORTS, pages, strict=True))}
        write_folder(folder, self.command, files, self.manifest(), reserved=self.reserved, inputs=self.inputs)
        return Path(folder)


def save_described(path: str | Path, content: bytes, report: dict[str, Any], inputs: Sequence[Path]) -> None:
    """Write one file, and its report under the same name with `.json` added."""
    beside = Path(f"{path}.json")
    if os.path.lexists(beside) and not _is_report(beside, report):
        raise Refused(f"'{beside}' already exists. Remove it, or choose another name with -o.")
    write_file(path, content, inputs=inputs)
    write_file(beside, json_bytes(report), replace=True, inputs=inputs)


def _is_report(path: Path, like: dict[str, Any]) -> bool:
    """Whether the same command wrote the file, for an output that may have been removed since."""
    try:
        found = json.loads(path.read_bytes())
        return found.keys() == like.keys() and found["command"] == like["command"]
    except (OSError, ValueError, AttributeError):
        return False
