"""Find the best recipe within a time budget, or the fastest that keeps enough accuracy."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from qsurgeon.commands.compare import Comparison, judge_of, over_limit
from qsurgeon.commands.edits import Passes, edits
from qsurgeon.commands.job import Job, Options, input_files, open_job
from qsurgeon.commands.result import Result
from qsurgeon.commands.sweep import Sweep, Variant, sweeping
from qsurgeon.data.samples import Samples, hold_back
from qsurgeon.errors import QsurgeonError, Refused
from qsurgeon.graph.reading import Source
from qsurgeon.pipeline import Pipeline
from qsurgeon.recipe import Recipe, RecipeSource, built_in_recipes, load_recipe
from qsurgeon.scoring.judge import Judge
from qsurgeon.scoring.score import Difference

FEWEST_SAMPLES = 8
LEAST_GAIN = 0.25
"""Points that a gain's whole interval must pass. Among many trials, some small gain is always luck."""
FASTER = 0.95
"""A smaller saving in latency is within the noise of timing."""
RECIPE = "recipe.yaml"


class Trial(NamedTuple):
    variant: Variant
    difference: Difference
    """From the default recipe, on the held-back samples."""
    drop: float
    """The most that it is likely to lose from float, in points of the reported metric."""
    taken: bool
    """Whether it beat the best so far."""

    def to_json(self) -> dict[str, Any]:
        return {**self.variant.to_json(), **self.difference.to_json(), "drop": self.drop, "taken": self.taken}


@dataclass
class Climb:
    """Keeps each edit of the best recipe so far that clearly improves it, on held-back samples alone."""

    sweep: Sweep
    pipeline: Pipeline
    judge: Judge
    max_drop: float | None
    unit: float
    """Points of the reported metric for each point of this judge's."""
    trials: list[Trial] = field(default_factory=list)
    untried: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, job: Job, sweep: Sweep) -> "Climb":
        whole, final, max_drop = job.pipeline, judge_of(job), job.recipe.settings.max_drop
        if (count := Samples.of(whole.samples).distinct) < FEWEST_SAMPLES:
            raise Refused(
                f"search needs at least {FEWEST_SAMPLES} distinct calibration samples to fit and to choose "
                f"on, and has {count}. Give more with --calib; 100 is a good number."
            )
        fit, held = hold_back(whole.samples)
        pipeline = Pipeline(whole.intake, fit, format=whole.format, io=whole.io, target=whole.target)
        # Fidelity is the steadiest on few samples; but a limit on agreement can be tested as it stands.
        literal = max_drop is not None and final.metric.startswith("agreement")
        judge = Judge(whole.reference, held, final.task if literal else None)
        return cls(sweep, pipeline, judge, max_drop, final.float_score.value / 100)

    @property
    def best(self) -> Trial:
        return next(trial for trial in reversed(self.trials) if trial.taken)

    def run(self, given: Recipe, deadline: float) -> None:
        start = time.monotonic()
        self._try("default", load_recipe(built_in_recipes()["default"]).passes)
        # Time must be left for one more trial, and for two recipes on all the samples.
        deadline -= 4 * (time.monotonic() - start)
        seen = {self.best.variant.name}
        extra = [(f"as in {given.name}", given.passes)] * bool(given.passes) + [("no passes", ())]
        while waiting := [e for e in (*extra, *edits(self.best.variant.passes)) if e[0] not in seen]:
            if time.monotonic() > deadline:
                self.untried = [name for name, _ in waiting]
                return
            edit, passes = waiting[0]
            seen.add(edit)
            base = self.best.variant.name
            try:
                self._try(edit if base == "default" or waiting[0] in extra else f"{base}, {edit}", passes)
            except QsurgeonError as error:
                self.notes.append(f"The trial '{edit}' has no score. {error}")
            self.pipeline.keep_only([self.best.variant.passes])

    def within(self, trial: Trial) -> bool:
        return self.max_drop is not None and trial.drop <= self.max_drop

    def _try(self, name: str, passes: Passes) -> None:
        variant = self.sweep.measure(name, passes, self.pipeline, self.judge)
        if any(trial.variant.digest == variant.digest for trial in self.trials):
            return
        default = self.trials[0].variant if self.trials else variant
        drop = self.judge.difference(self.judge.float_score, variant.score).interval[1] * self.unit
        trial = Trial(variant, self.judge.difference(variant.score, default.score), drop, taken=False)
        self.trials.append(trial._replace(taken=not self.trials or self._beats(trial, self.best)))

    def _beats(self, trial: Trial, best: Trial) -> bool:
        if self.within(best):
            return self.within(trial) and trial.variant.latency < FASTER * best.variant.latency
        gain = self.judge.difference(trial.variant.score, best.variant.score)
        return self.within(trial) or gain.interval[0] > LEAST_GAIN

    def reason(self) -> str:
        best, default, others = self.best, self.trials[0], len(self.trials) - 1
        if self.untried and not others:
            return "Kept the default: the budget left no time for another recipe. Raise --budget."
        if self.within(best):
            limit = f"that stay within {self.max_drop:g} points of float on the held-back samples"
            if best is default:
                return (
                    f"Kept the default: of {others} other recipe(s), none of those {limit} is clearly faster."
                )
            return (
                f"Chose '{best.variant.name}', the fastest of the recipes {limit}: "
                f"{best.variant.latency:.2f} ms against the default's {default.variant.latency:.2f}."
            )
        missed = "" if self.max_drop is None else f"No recipe is surely within {self.max_drop:g} points. "
        if best is default:
            return f"{missed}Kept the default: none of {others} other recipe(s) is clearly better."
        low, high = best.difference.interval
        return (
            f"{missed}Chose '{best.variant.name}': {best.difference.gain:.2f} {self.judge.metric} above the "
            f"default on the held-back samples ({low:.2f} to {high:.2f})."
        )


@dataclass(repr=False)
class Search(Result):
    """What `search` found. `report` has the content of report.json."""

    command = "search"
    reserved = (RECIPE,)

    recipe: Recipe
    """The chosen passes with the settings that were given, ready for `apply`."""
    reason: str
    trials: list[Trial]
    untried: list[str]
    """The edits that the budget left no time for."""
    held_back: dict[str, Any]
    """The metric that the trials were scored by, and on how many samples."""
    final: Comparison
    """The default, and the chosen recipe if it is another, on the evaluation set."""

    def __post_init__(self) -> None:
        self.inputs = self.final.inputs

    def __repr__(self) -> str:
        return f"Search({self.reason!r})"

    @property
    def chosen(self) -> Variant:
        return self.final.variants[-1]

    @property
    def failures(self) -> list[str]:
        job = self.final.job
        worse = [pair for pair in self.final.pairs if pair.difference.clear and pair.difference.gain < 0]
        if worse and job.recipe.settings.max_drop is None:
            return [
                f"On the evaluation set '{self.chosen.name}' is clearly worse than the default. Use that."
            ]
        return over_limit(job, self.chosen)

    def files(self) -> dict[str, bytes]:
        settings, task = self.recipe.settings, self.recipe.settings.task
        if task and (callable(task.decoder) or task.metric):  # a file cannot hold a function
            settings = settings.model_copy(update={"task": None})
        return {RECIPE: replace(self.recipe, settings=settings).to_yaml().encode()}

    def to_json(self) -> dict[str, Any]:
        return {
            **self.final.to_json(),
            "verdict": self.final.verdict if self.final.pairs else None,
            "chosen": self.chosen.name,
            "reason": self.reason,
            "held_back": self.held_back,
            "trials": [trial.to_json() for trial in self.trials],
            "untried": self.untried,
        }


def search(
    model: Source,
    recipe: RecipeSource = (),
    *,
    budget: float = 600,
    output: str | Path | None = None,
    scheduler: str | None = None,
    **options: Unpack[Options],
) -> Search:
    """Look for about `budget` seconds for a better recipe than the default; with `max_drop`, a faster one.

    `recipe` gives the input, task and data, and its passes are tried too. `output` and `scheduler` are as
    for `compare`.
    """
    if not budget >= 0:
        raise Refused(f"The budget is {budget}. Give a number of seconds, such as 600.")
    deadline = time.monotonic() + budget
    Search.check_output(output, input_files(model, recipe))
    with sweeping(output, scheduler) as sweep:
        job = open_job(model, recipe, **options)
        climb = Climb.of(job, sweep)
        climb.run(job.recipe, deadline)
        climb.pipeline.keep_only([])
        job.notes += climb.notes
        default, best = climb.trials[0].variant, climb.best.variant
        finalists = [default] if best is default else [default, best]
        final = Comparison(
            job, [sweep.measure(v.name, v.passes, job.pipeline, judge_of(job)) for v in finalists]
        )
        held_back = {"metric": climb.judge.metric, "samples": len(climb.judge.samples)}
        chosen = replace(job.recipe, passes=best.passes, name=Path(RECIPE).stem)
        result = Search(chosen, climb.reason(), climb.trials, climb.untried, held_back, final)
        if output is not None:
            result.save(output)
    return result
