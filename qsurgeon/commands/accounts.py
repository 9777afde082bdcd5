"""What each pass did and what it was worth, as report.json states it."""

from typing import Any

from qsurgeon.commands.job import Job, Measurement
from qsurgeon.errors import QsurgeonError
from qsurgeon.graph.runtime import Session
from qsurgeon.pipeline import Step
from qsurgeon.recipe import options_of
from qsurgeon.scoring.score import Score

Entry = dict[str, Any]


def try_measure(job: Job, step: Step, what: str, *, check: bool = False) -> Measurement | None:
    """Measure a model other than the final one. A later pass may remove what stops it converting."""
    if not (job.judge and job.pipeline.can_convert()):
        return None
    try:
        return job.measure(step, content=job.pipeline.convert(step, check=True) if check else None)
    except QsurgeonError as error:
        job.notes.append(f"The model {what} has no score. {error}")
        return None


def change(job: Job, after: Score | None, before: Score | None) -> Entry:
    """The paired difference of two scores; its keys are null if one is missing."""
    if job.judge is None or after is None or before is None:
        return {"gain": None, "interval": None, "clear": None}
    return job.judge.difference(after, before).to_json()


def score_of(measured: Measurement | None) -> Score | None:
    return measured.score if measured else None


def readings(measured: Measurement | None) -> Entry:
    if measured is None:
        return {"score": None, "size": None, "latency_ms": None}
    return {"score": measured.score.value, "size": measured.size, "latency_ms": measured.latency}


def account(job: Job, steps: list[Step], baseline: Measurement | None, *, ablate: bool) -> list[Entry]:
    """One entry for each pass. `steps` begins with the baseline."""
    float_score = job.judge.float_score if job.judge else None
    gap = change(job, float_score, score_of(baseline))
    asked = {rewrite.name for rewrite in job.recipe.passes}
    entries, before = [], baseline
    for step in steps[1:]:
        assert step.rewrite
        after = try_measure(job, step, f"after {step.rewrite.name}")
        entry = {**_doings(step), **readings(after), **change(job, score_of(after), score_of(before))}
        entry["for_target"] = step.rewrite.name not in asked
        # A share of a gap that is itself noise would be any number at all.
        if entry["gain"] is not None and gap["clear"] and gap["gain"] > 0:
            entry["share"] = entry["gain"] / gap["gain"]
        if job.judge and not step.rewrite.exact and step.changed:
            earlier = float_score
            float_score = job.judge.score(
                Session(step.model.whole()), f"Scoring {step.rewrite.name} in float"
            )
            damage = change(job, float_score, earlier)
            entry.update(float_score=float_score.value, float_change=damage)
            entry["int8_effect"] = None if entry["gain"] is None else entry["gain"] - damage["gain"]
        entries.append(entry)
        before = after
    if ablate:
        for index, entry in enumerate(entries):
            if not entry["for_target"]:
                entry["ablation"] = _without(job, steps, index + 1, before)
    return entries


def _doings(step: Step) -> Entry:
    assert step.rewrite
    return {
        "name": step.rewrite.name,
        "options": options_of(step.rewrite),
        "exact": step.rewrite.exact,
        "skipped": step.skipped,
        "matched": len(step.outcome.matched),
        "sites": step.outcome.matched,
        "declined": [{"site": site, "reason": reason} for site, reason in step.outcome.declined],
        "notes": step.outcome.notes,
        "seconds": step.seconds,
        **dict.fromkeys(("share", "float_score", "float_change", "int8_effect", "ablation")),
    }


def _without(job: Job, steps: list[Step], index: int, final: Measurement | None) -> Entry:
    """What the whole recipe gains over the recipe with one pass left out."""
    step, left_out = steps[index - 1], steps[index]
    assert left_out.rewrite
    if left_out.changed:
        for later in steps[index + 1 :]:
            assert later.rewrite
            step = job.pipeline.extend(step, later.rewrite)
        measured = try_measure(job, step, f"without {left_out.rewrite.name}")
    else:
        measured = final
    return {**readings(measured), **change(job, score_of(final), score_of(measured))}
