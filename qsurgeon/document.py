"""Settings read from YAML or given in Python, checked with errors that say where."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError

from qsurgeon.errors import Refused, suggestion

Section = TypeVar("Section", bound=BaseModel)
Place = tuple[str | int, ...]
"""The keys and list positions that lead to a value."""

MOST_BYTES = 256 * 1024
MOST_DEPTH = 16
MOST_VALUES = 20_000
"""Counted with aliases expanded."""


def spelled(name: object) -> str:
    """A key or a choice without what people vary: letter case, and the mark between words."""
    return str(name).strip().lower().replace("-", "_").replace(" ", "_")


@dataclass
class Document:
    value: Any
    source: str
    lines: dict[Place, int] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Document:
        document = cls(None, str(path))
        with path.open("rb") as file:
            text = file.read(MOST_BYTES + 1)
        if len(text) > MOST_BYTES:
            raise document.error((), f"It is over {MOST_BYTES // 1024} KiB, too large for a recipe.")
        try:
            document._check_depth(text)
            if root := yaml.compose(text, yaml.SafeLoader):
                document._locate(root, ())
            document.value = yaml.safe_load(text)
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise Refused(f"{path}{line}: This is not valid YAML: {error.problem}.") from error
        except (yaml.YAMLError, ValueError) as error:
            cause = str(error).splitlines()[0]
            raise document.error((), f"This is not YAML text in UTF-8: {cause}.") from error
        return document

    def error(self, place: Place, message: str) -> Refused:
        known = (place[:end] for end in range(len(place), 0, -1) if place[:end] in self.lines)
        line = next((f", line {self.lines[found]}" for found in known), "")
        return Refused(f"{self.source}{line}: {message}")

    def section(self, kind: type[Section], given: Any, place: Place, title: str) -> Section:
        """Check one mapping of the document against its model. `title` is what messages call it."""
        if isinstance(given, kind):
            return given
        if not isinstance(given, Mapping | None):
            raise self.error(place, f"Write {title} as 'key: value' pairs. Its keys: {_keys(kind)}.")
        values, within = {}, f" in {title}" if place else ""
        for written, value in (given or {}).items():
            key = spelled(written)
            if key not in kind.model_fields:
                hint = suggestion(key, kind.model_fields) or f" Its keys: {_keys(kind)}."
                raise self.error((*place, key), f"There is no key '{written}' in {title}.{hint}")
            values[key] = _chosen(value, choices(kind.model_fields[key].annotation))
        try:
            checked = kind.model_validate(values)
        except ValidationError as error:
            # Of a union's errors, the deepest is from the form that the user meant.
            errors = error.errors()
            found = max(
                (e for e in errors if e["loc"][:1] == errors[0]["loc"][:1]), key=lambda e: len(e["loc"])
            )
            if not found["loc"]:
                raise self.error(place, f"In {title}: {_sentence(found['msg'])}") from error
            key = str(found["loc"][0])
            if found["type"] == "missing" and key not in values:
                raise self.error(place, f"Add the key '{key}' to {title}.") from error
            hint = suggestion(str(found["input"]).lower(), choices(kind.model_fields[key].annotation))
            if found["type"] == "float_parsing" and re.search(r"\d,? +\d|,.*,", str(found["input"])):
                hint = " Put several in square brackets."
            message = f"'{key}'{within} cannot be {values.get(key)!r:.80}. {_sentence(found['msg'])}{hint}"
            raise self.error((*place, key), message) from error
        for key, value in values.items():
            # YAML reads yes, no, on and off as booleans, which pydantic would take for 1 and 0.
            if isinstance(value, bool) and not isinstance(getattr(checked, key), bool):
                raise self.error((*place, key), f"'{key}'{within} cannot be {value}. Give a number.")
        return checked

    def _check_depth(self, text: bytes) -> None:
        """On the event stream, because building the tree recurses."""
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MOST_DEPTH:
                raise self.error((), f"It nests more than {MOST_DEPTH} levels deep. Flatten it.")

    def _locate(self, node: yaml.Node, place: Place) -> None:
        """Record each value's line. Aliases are followed, so this also bounds what they expand to."""
        if len(place) > MOST_DEPTH or len(self.lines) > MOST_VALUES:
            limits = f"{MOST_VALUES} values or {MOST_DEPTH} levels"
            raise self.error((), f"It expands to more than {limits}. Remove the nested aliases.")
        for key, start, child in self._children(node, place):
            line = start.start_mark.line + 1
            if first := self.lines.get((*place, key)):
                raise Refused(
                    f"{self.source}, line {line}: '{key}' is already set on line {first}. Keep one."
                )
            self.lines[*place, key] = line
            self._locate(child, (*place, key))

    def _children(self, node: yaml.Node, place: Place) -> Iterator[tuple[str | int, yaml.Node, yaml.Node]]:
        if isinstance(node, yaml.SequenceNode):
            yield from ((index, child, child) for index, child in enumerate(node.value))
        elif isinstance(node, yaml.MappingNode):
            for key, child in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise self.error(place, "A key must be a plain name.")
                yield spelled(key.value), key, child


def choices(annotation: Any) -> list[str]:
    """The words that a field of this type takes."""
    if get_origin(annotation) is Literal:
        return [word for word in get_args(annotation) if isinstance(word, str)]
    return [word for inner in get_args(annotation) for word in choices(inner)]


def _chosen(value: Any, words: list[str]) -> Any:
    if isinstance(value, list):
        return [_chosen(item, words) for item in value]
    return next((word for word in words if isinstance(value, str) and spelled(word) == spelled(value)), value)


def _keys(kind: type[BaseModel]) -> str:
    return ", ".join(kind.model_fields) or "none"


def _sentence(message: str) -> str:
    message = message.removeprefix("Value error, ").replace("Input should", "It should").rstrip(".")
    message = message.replace("a valid tuple", "a list, in square brackets")
    return f"{message[:1].upper()}{message[1:]}."
