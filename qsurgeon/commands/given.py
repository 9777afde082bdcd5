"""A recipe with a command's options laid over it."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from qsurgeon.errors import Refused, suggestion
from qsurgeon.recipe import Data, Recipe, RecipeSource, Settings, load_recipe


def with_options(recipe: RecipeSource, options: Mapping[str, Any]) -> tuple[Recipe, dict[str, Any]]:
    """The recipe, and its `calib`, `eval` and `labels`. These come apart since they need not be paths."""
    known = [*Data.model_fields, *Settings.model_fields]
    if unknown := [key for key in options if key not in known]:
        raise Refused(f"There is no option '{unknown[0]}'.{suggestion(unknown[0], known)}")
    if not isinstance(options.get("labels"), str | PathLike | None):
        raise Refused("`labels` must be a path. Save an array of labels with numpy.save, and give that file.")
    recipe = load_recipe(recipe).override(**{k: v for k, v in options.items() if k not in Data.model_fields})
    data = {key: value if options.get(key) is None else options[key] for key, value in recipe.settings.data}
    return recipe, data
