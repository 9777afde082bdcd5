"""The rewrites, one per file, and how to find one by name.

A module is imported only when its pass is asked for. Other packages add passes through the
`qsurgeon.passes` entry point group.
"""

import pkgutil
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from qsurgeon.errors import Refused, suggestion
from qsurgeon.passes.base import Context, Declined, Outcome, Pass, SitePass

if TYPE_CHECKING:
    from qsurgeon.passes.clip_ranges import ClipRanges as ClipRanges
    from qsurgeon.passes.decompose_pools import DecomposePools as DecomposePools
    from qsurgeon.passes.densify_depthwise import DensifyDepthwise as DensifyDepthwise
    from qsurgeon.passes.detach_decode import DetachDecode as DetachDecode
    from qsurgeon.passes.distill import Distill as Distill
    from qsurgeon.passes.equalize_channels import EqualizeChannels as EqualizeChannels
    from qsurgeon.passes.fold_focus import FoldFocus as FoldFocus
    from qsurgeon.passes.fold_shuffles import FoldShuffles as FoldShuffles
    from qsurgeon.passes.normalize_boxes import NormalizeBoxes as NormalizeBoxes
    from qsurgeon.passes.refit_weights import RefitWeights as RefitWeights
    from qsurgeon.passes.split_concat import SplitConcat as SplitConcat
    from qsurgeon.passes.swap_activations import SwapActivations as SwapActivations
    from qsurgeon.passes.widen_channels import WidenChannels as WidenChannels

__all__ = ["Context", "Declined", "Outcome", "Pass", "SitePass", "available", "built_in", "find"]

ENTRY_POINTS = "qsurgeon.passes"


def built_in() -> dict[str, type[Pass]]:
    """The passes that ship with qsurgeon, by name."""
    return {name: kind for name in _modules() if (kind := _own(name))}


def available() -> dict[str, type[Pass]]:
    """The built-in passes and those that installed packages add, by name."""
    return {name: find(name) for name in _names()}


def find(name: str) -> type[Pass]:
    """The pass that a recipe calls `name`."""
    if own := _own(name):
        return own
    for entry in entry_points(group=ENTRY_POINTS, name=name):
        try:
            kind = entry.load()
        except Exception as error:
            raise Refused(
                f"The pass '{name}' cannot be loaded from {entry.value}: {error}. Reinstall its package."
            ) from error
        if not (isinstance(kind, type) and issubclass(kind, Pass)):
            raise Refused(f"The entry point '{name}' names {entry.value}, which is not a subclass of Pass.")
        return _called(kind, name)
    hint = suggestion(name, _names()) or " `qsurgeon passes` lists them."
    raise Refused(f"There is no pass '{name}'.{hint}")


@cache
def _called(kind: type[Pass], name: str) -> type[Pass]:
    """The pass under its entry point's name, so that a recipe written with it can be read again."""
    members = {"name": name, "__module__": kind.__module__, "__doc__": kind.__doc__}
    return kind if kind.name == name else type(kind.__name__, (kind,), members)


def _names() -> list[str]:
    return [*built_in(), *sorted(entry_points(group=ENTRY_POINTS).names)]


def _modules() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def _own(name: str) -> type[Pass] | None:
    members = vars(import_module(f"{__name__}.{name}")).values() if name in _modules() else ()
    kinds = (member for member in members if isinstance(member, type) and issubclass(member, Pass))
    return next((kind for kind in kinds if getattr(kind, "name", None) == name), None)


if not TYPE_CHECKING:

    def __getattr__(class_name: str) -> type[Pass]:
        for name in _modules():
            if name.title().replace("_", "") == class_name and (kind := _own(name)):
                return kind
        raise AttributeError(f"module '{__name__}' has no attribute '{class_name}'")
