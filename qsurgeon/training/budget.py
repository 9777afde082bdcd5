"""Swapping as many activations as an error budget allows, cheapest first."""

from collections.abc import Sequence

import numpy as np

from qsurgeon.data.samples import hold_back
from qsurgeon.data.subsets import spread
from qsurgeon.fitting.heads import find_heads, importance
from qsurgeon.fitting.sensitivity import Probe
from qsurgeon.graph.ir import Array, Graph
from qsurgeon.graph.model import Model
from qsurgeon.graph.runtime import Session, Tensors
from qsurgeon.parallel import imap
from qsurgeon.training.activations import Replacement, Site
from qsurgeon.training.swapping import Swapper

PROBES = 16
MOST_HELD = 32
MOST_TRIALS = 5  # each is a whole refit


def swap_within(
    model: Model, sites: Sequence[Site], to: Replacement, samples: Sequence[Tensors], budget: float
) -> tuple[float, dict[Site, float]]:
    """Returns the error measured on held-back samples, and the estimated error of each site that remains.

    Errors are fractions of the signal. The estimates order the sites and say how many to try; only a
    measurement accepts a count.
    """
    fitting, held = hold_back(samples)
    swapper = Swapper(model, sites, to, fitting)
    harms = _harms(model, swapper, sites, fitting)
    order = sorted(sites, key=harms.__getitem__)
    expected = np.cumsum([0, *(harms[site] for site in order)])
    good, bad, bias = 0, len(order) + 1, 1.0
    best, best_error = model.body, 0.0
    for _ in range(MOST_TRIALS):
        if bad - good == 1:
            break
        # Aim a little low, so that the last trials are likely to pass.
        count = int(np.clip(np.sum(bias * expected <= (0.97 * budget) ** 2) - 1, good + 1, bad - 1))
        body = swapper.swap(order[:count])
        error = output_error(model, body, spread(held, MOST_HELD))
        bias = error**2 / (expected[count] + 1e-30)
        if error <= budget:
            good, best, best_error = count, body, error
        else:
            bad = count
    model.body = best
    return best_error, {site: float(np.sqrt(bias * harms[site])) for site in order[good:]}


def _harms(
    model: Model, swapper: Swapper, sites: Sequence[Site], samples: Sequence[Tensors]
) -> dict[Site, float]:
    def power(values: Tensors, gradients: Tensors) -> dict[str, Array]:
        return {name: np.square(g).sum((0, *range(2, g.ndim))) for name, g in gradients.items()}

    probe = Probe(model, [site.output for site in sites])
    found = list(probe.map(power, samples, swapper.attention.draw(PROBES), "Ranking swaps"))
    return {
        site: float(np.sum(swapper.errors(site) * sum(p.get(site.output, 0) for p in found))) / PROBES
        for site in sites
    }


def output_error(model: Model, body: Graph, samples: Sequence[Tensors]) -> float:
    """The RMS difference that another body makes at the model's heads, as a fraction of the signal."""
    heads = find_heads(model)
    before, after = (Session(graph, [head.name for head in heads]) for graph in (model.body, body))

    def harm(sample: Tensors) -> float:
        wanted, found = before(sample), after(sample)
        return sum(
            float(np.sum(c * (found[n] - wanted[n]) ** 2)) for n, c in importance(heads, wanted).items()
        )

    return float(np.sqrt(np.mean(list(imap(harm, samples)))))
