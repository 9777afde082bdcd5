"""An activation `f` is replaced, channel by channel, with the nearest `c * g(a * z + b) + d`.

`a` and `b` fold into the layer before it, `c` and `d` into the layers after it, so the body is left with a
plain `g` and no extra operator. Every layer is then refitted to give what it gave before.
"""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from qsurgeon.errors import Refused, suggestion
from qsurgeon.fitting.layerwise import FEWEST_SAMPLES
from qsurgeon.graph.ir import Graph
from qsurgeon.graph.model import Model
from qsurgeon.passes.base import Context, Outcome, Pass
from qsurgeon.training.activations import KINDS, Kind, Replacement, Site, define, find_sites, is_exact
from qsurgeon.training.budget import swap_within
from qsurgeon.training.swapping import Swapper, can_scale


@dataclass(frozen=True)
class SwapActivations(Pass):
    """Replace SiLU, HardSwish, Mish, GELU or LeakyReLU with an activation that the device runs.

    It is approximate. Each replacement is scaled and shifted to suit its channel, and the layers after it
    are refitted on the calibration samples. Follow it with distill to recover more.

        Conv -> z * Sigmoid(z) -> Conv  becomes  Conv' -> Relu -> Conv'
    """

    exact = False

    to: Replacement = field(default="hardswish", metadata={"help": "The activation to put in."})
    kinds: tuple[Kind, ...] = field(default=KINDS, metadata={"help": "The activations to take out."})
    nodes: tuple[str, ...] = field(
        default=(), metadata={"help": "Swap only at these node or tensor names; * matches anything."}
    )
    budget: float | None = field(
        default=None,
        metadata={"help": "Swap the cheapest sites only, up to this output error in percent of the signal."},
    )
    fit: bool = field(
        default=True, metadata={"help": "False changes no weight, for a model that you will retrain."}
    )

    def __post_init__(self) -> None:
        if self.budget is not None and not self.budget >= 0:
            raise ValueError("budget must be 0 or more")
        if self.budget is not None and not self.fit:
            raise ValueError("a budget is measured on fitted swaps, so it cannot go with fit: false")

    def run(self, model: Model, context: Context) -> Outcome:
        sites = [s for s in self._named(model.body) if s.kind in self.kinds and s.kind != self.to]
        fitted = [site for site in sites if self.fit and not is_exact(model.body, site, self.to)]
        if fitted and len(context.samples) < FEWEST_SAMPLES:
            raise Refused(
                f"Swapping {fitted[0]} for {self.to} changes the outputs, and making up for that takes at "
                f"least {FEWEST_SAMPLES} calibration samples. Give them with --calib, or set `fit: false` on "
                "swap_activations if you will retrain the model."
            )
        for site in sites:
            if site not in fitted:
                define(model.body, site.output, self.to, site.source)
        model.body.prune()
        outcome = Outcome()
        remaining = self._fit(model, fitted, context, outcome) if fitted else {}
        outcome.matched = [f"{site} to {self.to}" for site in sites if site not in remaining]
        outcome.declined = [(str(site), reason) for site, reason in remaining.items()]
        return outcome

    def _fit(self, model: Model, sites: list[Site], context: Context, outcome: Outcome) -> dict[Site, str]:
        """Swap the sites. Returns those that remain, with the reason."""
        remaining: dict[Site, str] = {}
        unscaled = [site for site in sites if not can_scale(model.body, site)]
        if self.budget is None:
            model.body = Swapper(model, sites, self.to, context.samples).swap(sites)
        else:
            error, costs = swap_within(model, sites, self.to, context.samples, self.budget / 100)
            for site, cost in costs.items():
                remaining[site] = f"it is over the budget; its own output error would be about {cost:.1%}"
            outcome.notes.append(
                f"Swapped {len(sites) - len(remaining)} of {len(sites)} activations. On held-back samples "
                f"the output error is {error:.1%} of the signal; the budget is {self.budget:g}%."
            )
        if names := [str(site) for site in unscaled if site not in remaining]:
            outcome.notes.append(f"Not scaled, as no layer of their own feeds them: {', '.join(names)}.")
        return remaining

    def _named(self, body: Graph) -> list[Site]:
        names = {site: _names(body, site) for site in find_sites(body)}
        chosen: set[Site] = set()
        for pattern in self.nodes:
            escaped = pattern.replace("[", "[[]")
            matches = [site for site in names if any(fnmatchcase(name, escaped) for name in names[site])]
            if not matches:
                raise Refused(
                    f"swap_activations: '{pattern}' in `nodes` names no activation that can be swapped."
                    + suggestion(pattern, {name for found in names.values() for name in found})
                )
            chosen.update(matches)
        return [site for site in names if site in chosen or not self.nodes]


def _names(body: Graph, site: Site) -> list[str]:
    """What a user may call a site: its nodes and tensors, and those of the layer before it."""
    nodes = filter(None, (body.producer(site.source), *site.nodes))
    return [name for node in nodes for name in (node.name, node.output) if name]
