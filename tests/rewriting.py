"""What every exact pass must satisfy, whatever else its test looks at."""

from helpers import assert_same_outputs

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
    return after, outcome


def declined(rewrite, model, samples=()):
    """The reasons the pass gives for leaving the model exactly as it was."""
    after = model.copy()
    outcome = rewrite.run(after, Context(samples))
    assert not outcome.matched
    assert after.body.nodes() == model.body.nodes()
    return " ".join(reason for _, reason in outcome.declined)
