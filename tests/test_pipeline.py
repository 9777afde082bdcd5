import weakref
from dataclasses import dataclass, replace

import numpy as np
import pytest
from heads import head
from helpers import parse, samples_for

from qsurgeon import pipeline as pipelines
from qsurgeon.data import statistics
from qsurgeon.errors import CheckFailed
from qsurgeon.graph.intake import intake
from qsurgeon.graph.ir import scalar
from qsurgeon.graph.model import Range
from qsurgeon.graph.proto import to_proto
from qsurgeon.passes import ClipRanges, DetachDecode, NormalizeBoxes, Outcome, Pass, SplitConcat
from qsurgeon.pipeline import Pipeline

NET = """net (float[1,3,8,8] x) => (float[1,4,8,8] y) {
    a = Conv<pads=[1,1,1,1]>(x, w1)
    b = Relu(a)
    c = Conv(b, w2)
    d = Relu(c)
    y = Conv(d, w3)
}"""
PICKED = """net (float[1,3,8,8] x) => (float[1,5] best, int64[1,5] where) {
    a = Conv<pads=[1,1,1,1]>(x, w1)
    b = Relu(a)
    c = Conv(b, w2)
    flat = Flatten(c)
    best, where = TopK(flat, k)
}"""


def pipeline_for(text=NET, count=4, **options):
    taken = intake(parse(text, w1=(4, 3, 3, 3), w2=(4, 4, 1, 1), w3=(4, 4, 1, 1), k=np.array([5])))
    return Pipeline(taken, samples_for(taken.model, count), **options)


@dataclass(frozen=True)
class Scale(Pass):
    """Scales the weights that make `a` and `c`, which is exact when the factors cancel."""

    first: float = 4
    second: float = 0.25

    def run(self, model, context):
        for name, factor in (("a", self.first), ("c", self.second)):
            node = model.body.producer(name)
            model.body.update(node, {1: model.body.value(node, 1) * factor})
        CONTEXTS.append(context)
        return Outcome(["both"])


class Rough(Scale):
    exact = False


@dataclass(frozen=True)
class Edit(Pass):
    action: object

    def run(self, model, context):
        self.action(model, context)
        return Outcome()


CONTEXTS = []


@pytest.fixture
def observed(monkeypatch):
    """The names of each batch of tensors whose range was measured."""
    CONTEXTS.clear()
    batches, real = [], statistics.observe
    monkeypatch.setattr(statistics, "observe", lambda g, n, s: batches.append(set(n)) or real(g, n, s))
    return batches


@pytest.mark.parametrize("text", [NET, PICKED])
def test_an_exact_pass_that_changes_the_outputs_is_named(text):
    pipeline = pipeline_for(text)
    assert pipeline.rewrite([Scale()])[-1].changed
    with pytest.raises(CheckFailed, match="The pass scale changed the float output"):
        pipeline.rewrite([Scale(4, 0.3)])


def test_an_exact_pass_that_breaks_what_follows_topk_is_named():
    def smallest(model, context):
        model.tail.update(model.tail.producer("best"), largest=0)

    with pytest.raises(CheckFailed, match="The pass edit changed"):
        pipeline_for(PICKED).rewrite([Edit(smallest)])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda model, _: 1 / 0, "stopped with ZeroDivisionError"),
        (lambda model, _: setattr(model.tail, "outputs", ["d"]), "changed the model's inputs or outputs"),
        (lambda model, _: setattr(model.body, "outputs", ["d"]), "changed the model's inputs or outputs"),
        (lambda model, _: model.body.define("y", "Add", ["d", scalar(1)]), "changed the float output 'y'"),
    ],
)
def test_a_faulty_pass_is_named_and_leaves_the_earlier_model_whole(action, message):
    pipeline = pipeline_for()
    before = pipeline.convert(pipeline.baseline)
    with pytest.raises(CheckFailed, match=f"The pass edit {message}"):
        pipeline.rewrite([Edit(action)])
    assert pipeline.convert(pipeline.baseline) == before


@pytest.mark.parametrize("baseline_first", [True, False])
def test_only_tensors_whose_values_changed_are_observed_again(observed, baseline_first):
    pipeline = pipeline_for()
    if baseline_first:
        pipeline.calibrated(pipeline.baseline)
    baseline, step = pipeline.rewrite([Scale()])
    old, new = pipeline.calibrated(baseline).ranges, pipeline.calibrated(step).ranges
    assert len(observed) == 2 and "b" in observed[1] and observed[1] <= {"a", "b"}
    assert new["b"].high == pytest.approx(4 * old["b"].high) and new["y"] == old["y"]


def test_nothing_is_observed_until_a_conversion_and_then_only_once(observed):
    pipeline = pipeline_for()
    steps = pipeline.rewrite([Scale(), Scale(2, 0.5)])
    assert not observed
    assert pipeline.convert(steps[-1]) == pipeline.convert(steps[-1])
    assert len(observed) == 1


def test_a_chosen_range_survives_a_later_pass_unless_its_tensor_changes():
    def choose(model, context):
        model.ranges.update(b=Range(0, 0.5), d=Range(0, 0.25))

    pipeline = pipeline_for()
    ranges = pipeline.calibrated(pipeline.rewrite([Edit(choose), Scale()])[-1]).ranges
    assert ranges["d"] == Range(0, 0.25) and ranges["b"].high > 1


def test_recipes_share_their_prefix(observed):
    pipeline = pipeline_for()
    first, second = pipeline.rewrite([Scale(), Scale(2, 0.5)]), pipeline.rewrite([Scale(), Scale(8, 0.125)])
    assert first[1] is second[1] and first[2] is not second[2] and len(CONTEXTS) == 3


def test_the_teacher_is_the_model_before_the_first_approximate_pass(observed):
    steps = pipeline_for().rewrite([Scale(), Rough(1, 2), Rough(1, 3), Scale()])
    assert [context.teacher for context in CONTEXTS[:2]] == [None, None]
    assert all(context.teacher is steps[1].model for context in CONTEXTS[2:])
    assert all(context.cache is CONTEXTS[0].cache for context in CONTEXTS)


def test_per_tensor_weights_get_their_own_run_of_the_passes(observed):
    pipeline = pipeline_for()
    pipeline.rewrite([Scale()])
    pipeline.rewrite([Scale()], "int8-per-tensor")
    assert [context.per_channel for context in CONTEXTS] == [True, False]


def test_a_pass_is_skipped_without_data_or_for_a_format_that_it_does_not_serve():
    assert "needs calibration" in pipeline_for(count=0).rewrite([ClipRanges()])[-1].skipped
    assert "float16" in pipeline_for(format="float16").rewrite([ClipRanges()])[-1].skipped


def test_a_target_adds_the_passes_it_lacks_before_the_tuning(monkeypatch):
    needs = replace(pipelines.TARGETS["tidl"], passes=("decompose_pools", "detach_decode"))
    monkeypatch.setitem(pipelines.TARGETS, "tidl", needs)
    passes = pipeline_for(target="tidl").with_target([DetachDecode(), ClipRanges()])
    assert [rewrite.name for rewrite in passes] == ["detach_decode", "decompose_pools", "clip_ranges"]


@pytest.mark.parametrize("rewrite", [SplitConcat(), NormalizeBoxes(), DetachDecode()])
@pytest.mark.parametrize("decode", ["distances", "pose", "masks"])
def test_a_variant_of_the_head_needs_no_second_run_over_the_samples(observed, rewrite, decode):
    model = head(decode)
    pipeline = Pipeline(intake(to_proto(model.body)), samples_for(model, 3))
    pipeline.convert(pipeline.baseline)
    step = pipeline.rewrite([rewrite])[-1]
    pipeline.convert(step)
    assert step.outcome.matched and len(observed) == 1


def test_models_that_no_later_recipe_begins_with_are_freed():
    pipeline, idle = pipeline_for(), Edit(lambda model, context: None)
    shared, last = (weakref.ref(step) for step in pipeline.rewrite([Scale(), Scale(2, 0.5)])[1:])
    pipeline.outcome([idle])
    pipeline.keep_only([[idle, Scale(), Scale(8, 0.125)]])
    assert last() is None
    assert pipeline.outcome([idle, Scale()]) is shared()
