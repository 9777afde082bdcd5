"""A recipe with a command's options laid over it."""

from collections.abc import Mapping
from typing import Any

from qsurgeon.recipe import Data, Recipe, RecipeSource, load_recipe


def with_options(recipe: RecipeSource, options: Mapping[str, Any]) -> tuple[Recipe, dict[str, Any]]:
    """The recipe, and its `calib`, `eval` and `labels`. These come apart since they need not be paths."""
    recipe = load_recipe(recipe).override(**{k: v for k, v in options.items() if k not in Data.model_fields})
    data = {key: value if options.get(key) is None else options[key] for key, value in recipe.settings.data}
    return recipe, data
