"""Rewrite ONNX vision models so that they keep their accuracy as full-int8 TFLite.

result = qsurgeon.apply("default", "model.onnx", calib="calib.npy")
result.save("model-int8")
"""

from importlib import import_module
from typing import TYPE_CHECKING

from qsurgeon.errors import CheckFailed, QsurgeonError, Refused
from qsurgeon.progress import listening

if TYPE_CHECKING:
    from qsurgeon import passes
    from qsurgeon.commands.apply import Applied, apply
    from qsurgeon.commands.compare import compare
    from qsurgeon.commands.cut import cut
    from qsurgeon.commands.demo import demo
    from qsurgeon.commands.diagnose import diagnose
    from qsurgeon.commands.init import init
    from qsurgeon.commands.search import search
    from qsurgeon.commands.verify import verify
    from qsurgeon.graph.model import Model
    from qsurgeon.recipe import Recipe, load_recipe

__all__ = [
    "Applied", "CheckFailed", "Model", "QsurgeonError", "Recipe", "Refused", "apply", "compare", "cut",
    "demo", "diagnose", "init", "listening", "load_recipe", "passes", "search", "verify",
]  # fmt: skip

# Imported on first use, so that `import qsurgeon` and `--help` do not wait for ONNX Runtime.
_HOMES = {"Applied": "commands.apply", "Model": "graph.model", "Recipe": "recipe", "load_recipe": "recipe"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "passes":
            return import_module("qsurgeon.passes")
        if name == "__version__":
            return import_module("importlib.metadata").version("qsurgeon")
        if name not in __all__:
            raise AttributeError(f"module 'qsurgeon' has no attribute '{name}'")
        return getattr(import_module(f"qsurgeon.{_HOMES.get(name, f'commands.{name}')}"), name)

    def __dir__() -> list[str]:
        return __all__
