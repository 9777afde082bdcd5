"""Rounding each weight to the nearest step ignores what the layer is for. Given the rounded inputs it
will really see, a layer can be fitted to give the float model's outputs instead."""

from dataclasses import dataclass

from qsurgeon.data.statistics import calibrate
from qsurgeon.fitting.attention import Attention
from qsurgeon.fitting.layerwise import FEWEST_SAMPLES, refit
from qsurgeon.graph.grids import assign_grids
from qsurgeon.graph.model import Model
from qsurgeon.passes.base import Context, Outcome, Pass


@dataclass(frozen=True)
class RefitWeights(Pass):
    """Fit each layer to the float model, from quantized inputs, and put its weights on the int8 grid.

    It corrects the bias, solves a ridge regression and rounds with error feedback. A layer's change is
    kept only if it helps on calibration samples that it was not fitted on. It belongs last in a recipe.
    """

    exact = False
    needs_data = True
    keeps_ranges = True

    def run(self, model: Model, context: Context) -> Outcome:
        if len(context.samples) < FEWEST_SAMPLES:
            return Outcome(
                declined=[("the model", f"checking a fit takes at least {FEWEST_SAMPLES} samples")]
            )
        calibrate(model, context.samples)
        grids = assign_grids(model.body, model.ranges)
        attention = context.cache.get("attention") or Attention.measure(model, context.samples)
        outcome = Outcome()
        for node, method in refit(
            model.body, model.body.copy(), context.samples, grids, context.per_channel, attention
        ).items():
            if method == "unchanged":
                outcome.declined.append((str(node), "no change helped on the held-back samples"))
            else:
                outcome.matched.append(f"{node}: {method}")
        return outcome
