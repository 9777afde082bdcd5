"""What a recipe may contain: as a listing for people, and as JSON Schema for editors."""

from typing import Any

from pydantic_core import to_jsonable_python

from qsurgeon.document import choices
from qsurgeon.passes import Pass, available, built_in
from qsurgeon.recipe import MOST_PASSES, RecipeFile, built_in_recipes, options_model, summary


def listing() -> dict[str, Any]:
    """Every installed pass with its options, and the built-in recipes."""
    passes = [
        {
            "name": name,
            "summary": summary(kind),
            "exact": kind.exact,
            "needs_data": kind.needs_data,
            "options": _options(kind),
        }
        for name, kind in available().items()
    ]
    return {"passes": passes, "recipes": list(built_in_recipes())}


def schema() -> dict[str, Any]:
    """The JSON Schema of a recipe file. It knows the built-in passes."""
    whole = RecipeFile.model_json_schema()
    kinds = built_in()
    options = {name: options_model(kind).model_json_schema() for name, kind in kinds.items()}
    bare = [{"const": name, "description": summary(kind)} for name, kind in kinds.items()]
    keyed = {"type": "object", "properties": options, "additionalProperties": False, "maxProperties": 1}
    whole["properties"]["passes"].update(type="array", items={"anyOf": [*bare, keyed]}, maxItems=MOST_PASSES)
    shape = whole["properties"]["input_shape"]
    shape["anyOf"] = [*shape["anyOf"], {"type": "string"}]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **whole}


def _options(kind: type[Pass]) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "required": field.is_required(),
            "default": None if field.is_required() else to_jsonable_python(field.default, fallback=str),
            "choices": choices(field.annotation),
            "help": field.description or "",
        }
        for name, field in options_model(kind).model_fields.items()
    ]
