"""What a pass is."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from qsurgeon.graph.ir import Node
from qsurgeon.graph.model import Model
from qsurgeon.graph.runtime import Tensors

Plan = TypeVar("Plan")


@dataclass(frozen=True)
class Context:
    """What a pass may know besides the model. It never sees evaluation data."""

    samples: Sequence[Tensors] = ()
    """The calibration samples; empty if the user gave none."""
    per_channel: bool = True
    """Whether weights will get one scale per output channel."""
    teacher: Model | None = None
    """The model before the first approximate pass; None while every pass has been exact."""
    cache: dict[str, Any] = field(default_factory=dict)
    """Measurements that one pass leaves for the next. The reader checks that they still apply."""


@dataclass
class Outcome:
    """What a pass did, for the report."""

    matched: list[str] = field(default_factory=list)
    """One line for each site that was rewritten."""
    declined: list[tuple[str, str]] = field(default_factory=list)
    """Each site that was left alone, and why."""
    notes: list[str] = field(default_factory=list)


class Declined(Exception):
    """Raised by `SitePass.plan` with the reason for leaving a site alone."""


@dataclass(frozen=True)
class Pass(ABC):
    """A rewrite. Subclass it as a frozen dataclass: the fields are the options that a recipe can set.

    Describe an option with `field(default=..., metadata={"help": "..."})`.
    """

    name: ClassVar[str]
    """As written in recipes; by default the class name in snake case."""
    exact: ClassVar[bool] = True
    """Whether the float outputs stay the same. The runner checks this."""
    needs_data: ClassVar[bool] = False
    """Whether the pass can do nothing without calibration samples."""
    keeps_ranges: ClassVar[bool] = False
    """Whether the pass keeps `model.ranges` right. If not, the tensors it changed are observed again."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()

    @abstractmethod
    def run(self, model: Model, context: Context) -> Outcome:
        """Edit `model`, which is the pass's own copy. `statistics.calibrate` fills in missing ranges."""


@dataclass(frozen=True)
class SitePass(Pass, Generic[Plan]):
    """A pass that works node by node. Looking is apart from changing, so a declined site is untouched."""

    @abstractmethod
    def sites(self, model: Model) -> Iterable[Node]: ...

    @abstractmethod
    def plan(self, model: Model, node: Node) -> Plan:
        """What to do at this node, or raise `Declined`."""

    @abstractmethod
    def rewrite(self, model: Model, plan: Plan) -> None: ...

    def run(self, model: Model, context: Context) -> Outcome:
        outcome = Outcome()
        for site in list(self.sites(model)):
            # An earlier rewrite may have rewired this node, or replaced it.
            if node := model.body.producer(site.output, site.op):
                try:
                    plan = self.plan(model, node)
                except Declined as reason:
                    outcome.declined.append((str(node), str(reason)))
                else:
                    self.rewrite(model, plan)
                    model.body.prune()
                    outcome.matched.append(str(node))
        return outcome
