"""Score several recipes on identical samples, and say which differences are real."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from qsurgeon.commands.job import Job, Options, input_files, open_job
from qsurgeon.commands.result import Result
from qsurgeon.commands.sweep import Variant, sweeping
from qsurgeon.errors import QsurgeonError, Refused
from qsurgeon.graph.reading import Source
from qsurgeon.pipeline import Pipeline
from qsurgeon.recipe import Data, Recipe, RecipeSource, load_recipe
from qsurgeon.scoring.judge import Judge
from qsurgeon.scoring.score import Difference

SHARED = ("input", "task", "input_shape", "max_drop")
"""With the data, these must be the same for all recipes. Each keeps its own format, io and target."""


class Pair(NamedTuple):
    first: str
    second: str
    difference: Difference
    """The second's score minus the first's."""


@dataclass(repr=False)
class Comparison(Result):
    """What `compare` found. `report` has the content of report.json."""

    command = "compare"

    job: Job
    variants: list[Variant]

    def __post_init__(self) -> None:
        self.inputs, self.judge = self.job.inputs, judge_of(self.job)

    def __repr__(self) -> str:
        return f"Comparison({self.verdict!r})"

    @property
    def best(self) -> Variant:
        """The variant with the highest score, whether or not its lead is clear."""
        return max(self.variants, key=lambda variant: variant.score.value)

    @property
    def pairs(self) -> list[Pair]:
        pairs = combinations(self.variants, 2)
        return [Pair(a.name, b.name, self.judge.difference(b.score, a.score)) for a, b in pairs]

    @property
    def verdict(self) -> str:
        best = self.best
        leads = [(v, self.judge.difference(best.score, v.score)) for v in self.variants if v is not best]
        if all(variant.digest == best.digest for variant in self.variants):
            return "No difference: the recipes give the same file."
        level = [variant.name for variant, lead in leads if not lead.clear]
        if len(level) == len(leads):
            return f"No clear difference on {self.judge.samples.distinct} samples."
        if level:
            names = f"{best.name} and {', '.join(level)}"
            return f"No clear difference between {names}; the rest score clearly lower."
        second, lead = min(leads, key=lambda pair: pair[1].gain)
        return (
            f"{best.name} is clearly best: {lead.gain:.2f} {self.judge.metric} above {second.name} "
            f"({lead.interval[0]:.2f} to {lead.interval[1]:.2f})."
        )

    @property
    def failures(self) -> list[str]:
        return over_limit(self.job, self.best)

    def to_json(self) -> dict[str, Any]:
        float_score = self.judge.float_score
        return {
            **self.job.describe(),
            "variants": [
                {
                    **variant.to_json(),
                    "from_float": self.judge.difference(variant.score, float_score).to_json(),
                }
                for variant in self.variants
            ],
            "pairs": [{"first": a, "second": b, **difference.to_json()} for a, b, difference in self.pairs],
            "best": self.best.name,
            "verdict": self.verdict,
        }


def compare(
    recipes: Sequence[RecipeSource] | Mapping[str, RecipeSource],
    model: Source,
    *,
    output: str | Path | None = None,
    scheduler: str | None = None,
    **options: Unpack[Options],
) -> Comparison:
    """Convert `model` with each recipe and score them all on the same samples. A dict names the recipes.

    Scoring runs in local processes, or on the Dask cluster at the address `scheduler`. With `output`,
    the reports are saved there, and a run that was interrupted goes on where it stopped.
    """
    if isinstance(recipes, str | PathLike) or len(recipes) < 2:
        raise Refused("compare needs two or more recipes. To compare one with no passes, add `none`.")
    sources = list(recipes.values() if isinstance(recipes, Mapping) else recipes)
    inputs = [path for source in sources for path in input_files(model, source)]
    Comparison.check_output(output, inputs)
    own = {key: options.get(key) for key in ("format", "io", "target")}
    loaded = [load_recipe(source).override(**own) for source in sources]
    names = list(recipes) if isinstance(recipes, Mapping) else _names(loaded)
    with sweeping(output, scheduler) as sweep:
        job = replace(
            open_job(model, _common(dict(zip(names, loaded, strict=True)), options), **options), inputs=inputs
        )
        judge, first = judge_of(job), job.pipeline
        pipelines = {(first.format, first.io, first.target): first}
        variants = []
        for index, (name, recipe) in enumerate(zip(names, loaded, strict=True)):
            format, io, target = key = recipe.settings.format, recipe.settings.io, recipe.settings.target
            if key not in pipelines:
                pipelines[key] = Pipeline(first.intake, first.samples, format=format, io=io, target=target)
            try:
                variants.append(sweep.measure(name, recipe.passes, pipelines[key], judge))
            except QsurgeonError as error:
                raise type(error)(f"Recipe '{name}': {error}") from error
            pipelines[key].keep_only(later.passes for later in loaded[index + 1 :])
        result = Comparison(job, variants)
        if output is not None:
            result.save(output)
    return result


def judge_of(job: Job) -> Judge:
    if job.judge is None:
        raise Refused("There are no samples to score on. Give --calib with several samples, or --eval too.")
    return job.judge


def over_limit(job: Job, variant: Variant) -> list[str]:
    limit, drop = job.recipe.settings.max_drop, judge_of(job).float_score.value - variant.score.value
    if limit is None or drop <= limit:
        return []
    return [f"'{variant.name}' is {drop:.2f} points below float; --max-drop allows {limit:g}."]


def _names(recipes: list[Recipe]) -> list[str]:
    names = [recipe.name for recipe in recipes]
    return [f"{name} #{number}" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]


def _common(recipes: dict[str, Recipe], options: Options) -> Recipe:
    """The first recipe, with the settings that any of them gives for all."""
    found: dict[str, tuple[str, Any]] = {}
    for name, recipe in recipes.items():
        values = {key: getattr(recipe.settings, key) for key in SHARED}
        values |= {key: path and path.resolve() for key, path in recipe.settings.data}
        for key, value in values.items():
            if value is not None and options.get(key) is None:
                other, earlier = found.setdefault(key, (name, value))
                if earlier != value:
                    raise Refused(
                        f"The recipes '{other}' and '{name}' differ in `{key}`, so their scores would not be "
                        "comparable. Give it in only one of them, or the same in both."
                    )
    settings = {key: value for key, (_, value) in found.items()}
    data = {key: settings.pop(key, None) for key in Data.model_fields}
    return next(iter(recipes.values())).override(**settings, data=data)
