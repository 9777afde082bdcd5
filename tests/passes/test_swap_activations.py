import re

import numpy as np
import pytest
from helpers import assert_same_outputs, load, ops, samples_for

from qsurgeon.errors import Refused
from qsurgeon.graph.runtime import Session
from qsurgeon.passes.base import Context
from qsurgeon.passes.swap_activations import SwapActivations
from qsurgeon.training.activations import find_sites
from qsurgeon.training.budget import output_error

SILU = "{0}g = Sigmoid({1}) {0} = Mul({0}g, {1})"
SOURCES = {
    "silu": SILU,
    "hardswish": "{0} = HardSwish({1})",
    "mish": "{0} = Mish({1})",
    "gelu": "{0} = Gelu({1})",
    "leakyrelu": "{0} = LeakyRelu<alpha=0.1>({1})",
}


def block(activation=SILU, end="y = Conv(j, w4)", outputs="float[] y"):
    """Three activations, around a residual Add and a Concat."""
    return load(
        f"""g (float[1,4,12,12] x) => ({outputs}) {{
            z1 = Conv(x, w1, b1)  {activation.format("a1", "z1")}
            z2 = Conv(a1, w2)  {activation.format("a2", "z2")}
            s = Add(a1, a2)
            z3 = Conv<group=8, pads=[1,1,1,1]>(s, w3)  {activation.format("a3", "z3")}
            j = Concat<axis=1>(s, a3)
            {end}
        }}""",
        w1=(8, 4, 1, 1), b1=np.linspace(-1, 1, 8), w2=(8, 8, 1, 1), w3=(8, 1, 3, 3), w4=(3, 16, 1, 1),
    )  # fmt: skip


def swapped(model, **options):
    after = model.copy()
    return after, SwapActivations(**options).run(after, Context(samples_for(model)))


def error(before, after, name="y"):
    (sample,) = samples_for(before, 1, seed=9)
    wanted, found = (Session(model.whole())(sample)[name] for model in (before, after))
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("kind", SOURCES)
def test_each_kind_becomes_a_plain_relu_that_beats_a_bare_swap(kind):
    model = block(SOURCES[kind])
    after, outcome = swapped(model, to="relu")
    assert ops(after.body) == ["Conv", "Relu", "Conv", "Relu", "Add", "Conv", "Relu", "Concat", "Conv"]
    assert [line.split()[0] for line in outcome.matched] == [kind] * 3
    assert error(model, after) < 0.85 * error(model, swapped(model, to="relu", fit=False)[0])


@pytest.mark.parametrize(("to", "most"), [("hardswish", 0.04), ("relu6", 0.25)])
def test_scales_and_shifts_cost_no_operator(to, most):
    model = block()
    fitted, bare = swapped(model, to=to)[0], swapped(model, to=to, fit=False)[0]
    assert ops(fitted.body) == ops(bare.body)
    assert all(
        c.size == 1 for n in fitted.body.nodes("Mul", "Add") if (c := fitted.body.value(n, 1)) is not None
    )
    assert error(model, fitted) < min(most, 0.5 * error(model, bare))


def test_a_second_run_changes_nothing():
    after, _ = swapped(block())
    again, outcome = swapped(after)
    assert not outcome.matched and again.body.nodes() == after.body.nodes()


def test_an_activation_that_is_an_output_is_fitted_without_a_reader():
    model = block(outputs="float[] y, float[] a3")
    assert error(model, swapped(model)[0], "a3") < error(model, swapped(model, fit=False)[0], "a3")


def test_an_input_that_others_read_is_not_scaled():
    model = block(end="k = Conv(j, w4) y = Concat<axis=1>(k, z3)")
    after, outcome = swapped(model)
    assert re.fullmatch("Not scaled.*: silu 'a3'.", outcome.notes[0])
    assert error(model, after) < 0.1


@pytest.mark.parametrize(("nodes", "left"), [(("a2",), 2), (("z1", "a3g"), 1), (("a*",), 0)])
def test_sites_are_chosen_by_name(nodes, left):
    model = block()
    after, _ = swapped(model, nodes=nodes)
    assert ops(after.body).count("Sigmoid") == left
    assert error(model, after) < 0.1


def test_sites_are_chosen_by_kind():
    assert not swapped(block(), kinds=("gelu",))[1].matched


def test_a_mistyped_node_is_refused_with_near_names():
    with pytest.raises(Refused, match=r"'a2x' in `nodes`.*Did you mean 'a2'"):
        swapped(block(), nodes=("a2x",))


def test_without_data_only_exact_or_bare_swaps_are_made():
    with pytest.raises(Refused, match=r"silu 'a1'.*--calib.*fit: false"):
        SwapActivations().run(block(), Context())
    model = block("{0} = LeakyRelu<alpha=0.0>({1})")
    after = model.copy()
    SwapActivations(to="relu").run(after, Context())
    assert "LeakyRelu" not in ops(after.body)
    assert_same_outputs(model, after)
    assert len(SwapActivations(fit=False).run(block(), Context()).matched) == 3


def test_a_budget_spares_the_site_that_matters():
    model = load(
        f"""g (float[1,4,12,12] x) => (float[] y) {{
            z1 = Conv(x, w1)  {SILU.format("loud", "z1")}
            z2 = Conv(x, w2)  {SILU.format("quiet", "z2")}
            j = Concat<axis=1>(loud, quiet)
            y = Conv(j, w3)
        }}""",
        w1=(4, 4, 1, 1), w2=(4, 4, 1, 1), w3=np.hstack([np.eye(4), 0.02 * np.eye(4)])[..., None, None],
    )  # fmt: skip
    after, outcome = swapped(model, to="relu", budget=3)
    assert [site.output for site in find_sites(after.body)] == ["loud"]
    assert outcome.declined[0][0] == "silu 'loud'" and "over the budget" in outcome.declined[0][1]
    assert 0 < output_error(model, after.body, samples_for(model, seed=9)) < 0.03
    assert not swapped(model, to="relu", budget=100)[1].declined
    assert swapped(model, to="relu", budget=0)[0].body.nodes() == model.body.nodes()


@pytest.mark.parametrize("options", [{"budget": -1}, {"budget": float("nan")}, {"budget": 1, "fit": False}])
def test_bad_options(options):
    with pytest.raises(ValueError, match="budget"):
        SwapActivations(**options)
