"""The devices and runtimes that a file can be made for."""

from dataclasses import dataclass

from qsurgeon.errors import Refused, suggestion


@dataclass(frozen=True)
class Target:
    name: str
    passes: tuple[str, ...] = ()
    """The exact passes it needs."""
    xnnpack: bool = False
    """Whether to choose the forms that XNNPACK runs fastest."""
    grouped_conv: bool = False
    concat_inputs: int = 10


TARGETS = {"litert": Target("litert", xnnpack=True, grouped_conv=True)}


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise Refused(
            f"There is no target '{name}'.{suggestion(name, TARGETS)} Use one of: {', '.join(TARGETS)}."
        )
    return TARGETS[name]
