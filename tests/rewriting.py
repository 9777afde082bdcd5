"""What every exact pass must satisfy, whatever else its test looks at."""

import numpy as np
import pytest
from helpers import assert_same_outputs, samples_for

from qsurgeon.data.statistics import calibrate, fixed_ranges
from qsurgeon.graph.grids import grid_owners
from qsurgeon.graph.runtime import Session
from qsurgeon.passes.base import Context


def rewritten(rewrite, model, samples=()):
    """The model after the pass, which must match something, keep the outputs and then have nothing to do."""
    after = model.copy()
    outcome = rewrite.run(after, Context(samples))
    assert outcome.matched, outcome.declined
    assert_same_outputs(model, after)
    again = after.copy()
    assert not rewrite.run(again, Context(samples)).matched
    assert again.body.nodes() == after.body.nodes()
    assert_ranges_follow(rewrite, model, samples)
    return after, outcome


def assert_ranges_follow(rewrite, model, given):
    """Ranges that were observed before the pass and carried through it are those of the new tensors."""
    model, samples = model.copy(), given or samples_for(model, 2)
    model.ranges.clear()
    calibrate(model, samples)
    rewrite.run(model, Context(given))
    calibrate(model, samples)
    body = model.body
    names = set(grid_owners(body, merge=False).values()) - set(fixed_ranges(body))
    values = list(map(Session(body, names), samples))
    for name in names:
        seen = np.array([tensors[name] for tensors in values])
        assert model.ranges[name] == pytest.approx((seen.min(), seen.max()), rel=1e-3, abs=1e-4), name


def declined(rewrite, model, samples=()):
    """The reasons the pass gives for leaving the model exactly as it was."""
    after = model.copy()
    outcome = rewrite.run(after, Context(samples))
    assert not outcome.matched
    assert after.body.nodes() == model.body.nodes()
    return " ".join(reason for _, reason in outcome.declined)
