"""Recipes: which passes to run, and what the model's input and task are."""

import dataclasses
import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, create_model
from pydantic_core import to_jsonable_python

from qsurgeon.data.images import InputSpec
from qsurgeon.document import Document, Place, spelled
from qsurgeon.errors import Refused, suggestion
from qsurgeon.passes import Pass, find
from qsurgeon.scoring.tasks import TaskSpec

CONFIGS = Path(__file__).parent / "configs"
MOST_PASSES = 64
Format = Literal["int8", "int8-per-tensor", "int16", "dynamic", "float16", "float32"]
Shapes = tuple[PositiveInt, ...] | dict[str, tuple[PositiveInt, ...]]


def parse_shapes(given: Any) -> Any:
    """Input shapes as they are typed: `1,3,640,640`, `1x3x640x640`, or a list of `NAME:1,3,640,640`."""
    texts = [given] if isinstance(given, str) else given
    if not (isinstance(texts, list | tuple) and texts and all(isinstance(text, str) for text in texts)):
        return given
    shapes = {}
    for text in texts:
        name, _, sizes = text.rpartition(":")
        shapes[name] = re.split(r"\s*[,xX]\s*|\s+", sizes.strip("[]() "))
        if not all(size.isdecimal() for size in shapes[name]) or (len(texts) > 1 and not name):
            raise ValueError("write a shape as 1,3,640,640, or each of several as NAME:1,3,640,640")
    return shapes.get("", shapes)


class Data(BaseModel):
    """Where the samples are, relative to the recipe."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    calib: Path | None = Field(
        default=None, description="Calibration samples: an image folder, a .npy or a .npz."
    )
    eval: Path | None = Field(
        default=None, description="Evaluation samples. Without them, some of calib are held back."
    )
    labels: Path | None = Field(default=None, description="COCO JSON, a folder of YOLO txt files, or a CSV.")


class Settings(BaseModel):
    """Everything in a recipe but its passes. A flag of the same name overrides each."""

    model_config = ConfigDict(extra="forbid", frozen=True, title="qsurgeon recipe")

    input: InputSpec | None = Field(default=None, description="How an image file becomes the model's input.")
    task: TaskSpec | None = Field(
        default=None, description="What the outputs mean, which decides the metric."
    )
    data: Data = Data()
    input_shape: Annotated[Shapes | None, BeforeValidator(parse_shapes)] = Field(
        default=None,
        description="The size of an input that the model leaves open, or one for each input name.",
    )
    io: Literal["int8", "uint8", "float"] = Field(
        default="int8", description="The type of the inputs and outputs."
    )
    target: Literal["litert", "edgetpu", "ethos-u", "tflite-micro", "tidl"] = Field(
        default="litert", description="The runtime or accelerator that the file is for."
    )
    format: Format = Field(default="int8", description="How model.tflite stores weights and activations.")
    max_drop: float | None = Field(
        default=None,
        ge=0,
        le=100,
        description="Fail if the score ends more than this many points below float.",
    )


class RecipeFile(Settings):
    """A qsurgeon recipe."""

    passes: Any = Field(description="The rewrites, in order.")


@dataclass(frozen=True)
class Recipe:
    passes: tuple[Pass, ...] = ()
    settings: Settings = dataclasses.field(default_factory=Settings)
    name: str = "recipe"

    def override(self, **settings: Any) -> "Recipe":
        """The recipe with those of the settings that are not None, checked as a file's are."""
        given = {key: value for key, value in settings.items() if value is not None}
        checked = _settings(Document({**dict(self.settings), **given}, "Options"), Settings)
        return replace(self, settings=checked)

    def to_dict(self) -> dict[str, Any]:
        """As a file would hold it, but without `data`, whose paths mean nothing elsewhere."""
        settings = self.settings.model_dump(exclude={"data"}, exclude_defaults=True)
        steps = [{p.name: options} if (options := options_of(p)) else p.name for p in self.passes]
        return _plain({"passes": steps, **settings})

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.to_dict(), sort_keys=False)


RecipeSource = Recipe | str | PathLike[str] | Sequence[Pass | str | Mapping[str, Any]] | Mapping[str, Any]


def load_recipe(source: RecipeSource) -> Recipe:
    """A recipe from a file, the name of a built-in one, a list of passes, or a file's content as a dict."""
    if isinstance(source, Recipe):
        return source
    if not isinstance(source, str | PathLike):
        return _recipe(Document(source, "Recipe"))
    path = _locate(Path(source))
    try:
        recipe = _recipe(Document.read(path))
    except OSError as error:
        raise Refused(f"The recipe '{path}' cannot be read: {error.strerror}.") from error
    data = {key: path.parent / value.expanduser() for key, value in recipe.settings.data if value}
    return replace(recipe.override(data=data), name=path.stem)


def built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(CONFIGS.glob("*.yaml"))}


def options_of(rewrite: Pass) -> dict[str, Any]:
    """The options that differ from their defaults, as plain JSON."""
    given = _plain(_given(rewrite))
    defaults = _plain({field.name: field.default for field in dataclasses.fields(rewrite)})
    return {name: value for name, value in given.items() if value != defaults[name]}


@cache
def options_model(kind: type[Pass]) -> type[BaseModel]:
    """What checks and describes a pass's options, made from its dataclass fields."""
    hints = get_type_hints(kind, include_extras=True)
    fields: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        default: Any = (
            field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        )
        if field.init:
            default = ... if default is dataclasses.MISSING else default
            fields[field.name] = hints[field.name], Field(default, description=field.metadata.get("help"))
    config = ConfigDict(
        extra="forbid", arbitrary_types_allowed=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )
    return create_model(kind.name, __config__=config, __doc__=summary(kind), **fields)


def summary(kind: type[Pass]) -> str:
    return " ".join((inspect.getdoc(kind) or "").split("\n\n")[0].split())


def _given(rewrite: Pass) -> dict[str, Any]:
    return {field.name: getattr(rewrite, field.name) for field in dataclasses.fields(rewrite) if field.init}


def _plain(value: Any) -> Any:
    return to_jsonable_python(value, fallback=_describe, inf_nan_mode="null")


def _describe(value: Any) -> str:
    """A Python object in a recipe, such as a decoder, by a name that is the same in every run."""
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"


def _locate(path: Path) -> Path:
    if path.suffix.lower() in (".onnx", ".tflite"):
        raise Refused(f"'{path}' is a model, not a recipe. The recipe comes first: default {path.name}")
    if path.exists() and not path.is_dir():
        return path
    known = built_in_recipes()
    name = path.stem.lower()
    if name in known and path.as_posix().lower() in (name, f"configs/{name}.yaml"):
        return known[name]
    hint = suggestion(name, known) or f" The built-in ones are {', '.join(known)}."
    raise Refused(f"There is no recipe file or built-in recipe '{path}'.{hint}")


def _recipe(document: Document) -> Recipe:
    if isinstance(document.value, list | tuple):
        lines = {("passes", *place): line for place, line in document.lines.items()}
        document = Document({"passes": document.value}, document.source, lines)
    file = _settings(document, RecipeFile)
    entries = [] if file.passes is None else file.passes
    if not isinstance(entries, list | tuple):
        raise document.error(("passes",), "Write 'passes' as a list, with '- ' before each pass.")
    if len(entries) > MOST_PASSES:
        raise document.error(("passes",), f"A recipe may have at most {MOST_PASSES} passes.")
    passes = tuple(_pass(document, entry, ("passes", index)) for index, entry in enumerate(entries))
    return Recipe(passes, Settings(**{key: value for key, value in file if key != "passes"}))


def _settings(document: Document, kind: type[Settings]) -> Any:
    values = document.value
    if isinstance(values, Mapping):
        values = dict(values)
        sections: dict[str, type[BaseModel]] = {"input": InputSpec, "task": TaskSpec, "data": Data}
        for key, given in values.items():
            if (name := spelled(key)) in sections and (given is not None or name == "data"):
                values[key] = document.section(sections[name], given, (name,), f"'{name}'")
    return document.section(kind, values, (), "the recipe")


def _pass(document: Document, entry: Any, place: Place) -> Pass:
    if isinstance(entry, Pass):
        if type(entry).__module__.startswith("qsurgeon.passes."):
            document.section(options_model(type(entry)), _given(entry), place, entry.name)
        return entry
    if isinstance(entry, type) and issubclass(entry, Pass):
        raise document.error(place, f"{entry.__name__} is a class. Give an instance: {entry.__name__}().")
    if isinstance(entry, str):
        entry = {entry: None}
    if not isinstance(entry, Mapping) or len(entry) != 1:
        raise document.error(
            place, "Write a pass as '- name', or as '- name:' with its options indented beneath the name."
        )
    ((written, given),) = entry.items()
    name = spelled(written)
    try:
        kind = find(name)
    except Refused as error:
        raise document.error(place, str(error)) from error
    options = document.section(options_model(kind), given, (*place, name), name)
    try:
        return kind(**{key: getattr(options, key) for key in options.model_fields_set})
    except (Refused, ValueError) as error:
        raise document.error(place, f"In {name}: {error}") from error
