"""The command line. Each command calls the library function of its name, and prints the result."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

import qsurgeon
from qsurgeon.errors import QsurgeonError, Refused
from qsurgeon.report import terminal

if TYPE_CHECKING:
    from qsurgeon.commands.result import Result

app = typer.Typer(
    help="Rewrite an ONNX vision model so that it keeps its accuracy as full-int8 TFLite.",
    epilog="Exit status: 0 done, 1 a check or threshold failed, 2 the input was refused.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A float ONNX model.", show_default=False)]
Output = Annotated[
    Path | None, Option("--output", "-o", metavar="DIR", help="By default a folder named after the model.")
]
OutputFile = Annotated[
    Path | None, Option("--output", "-o", metavar="FILE", help="By default named after the model.")
]
Settings = Annotated[
    str | None, Option("--recipe", metavar="RECIPE", help="A recipe that gives the input, task and data.")
]
Calib = Annotated[
    Path | None, Option(metavar="PATH", help="Calibration samples: an image folder, a .npy or a .npz.")
]
Eval = Annotated[
    Path | None, Option(metavar="PATH", help="Evaluation samples. By default some of --calib are held back.")
]
Probes = Annotated[Path | None, Option(metavar="PATH", help="Samples to measure on. By default --calib.")]
Labels = Annotated[
    Path | None,
    Option(
        metavar="PATH",
        help="COCO JSON, a CSV, or a YOLO or mask folder. By default the float model's predictions.",
    ),
]
Shape = Annotated[
    list[str] | None,
    Option(metavar="[NAME:]1,3,H,W", help="The size of an input that the model leaves open. Repeatable."),
]
Io = Annotated[
    str | None, Option(metavar="TYPE", help="int8 (default), uint8, or float with the tail inside the file.")
]
Target = Annotated[
    str | None, Option(metavar="NAME", help="litert (default), edgetpu, ethos-u, tflite-micro or tidl.")
]
Format = Annotated[
    str | None,
    Option(metavar="NAME", help="int8 (default), int8-per-tensor, int16, dynamic, float16 or float32."),
]
MaxDrop = Annotated[
    float | None, Option(metavar="POINTS", help="Exit 1 if the score ends more than this below float.")
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Score on this Dask cluster instead of in local processes.")
]


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"qsurgeon {version('qsurgeon')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_version, help="Print the version.")] = False,
) -> None: ...


@app.command()
def apply(
    recipe: Annotated[
        str, Argument(metavar="RECIPE", help="A YAML file, or a built-in name such as default.")
    ],
    model: ModelPath,
    output: Output = None,
    calib: Calib = None,
    eval: Eval = None,
    labels: Labels = None,
    input_shape: Shape = None,
    no_score: Annotated[bool, Option("--no-score", help="Only convert the final model.")] = False,
    ablate: Annotated[bool, Option("--ablate", help="Also score the recipe without each pass.")] = False,
    io: Io = None,
    target: Target = None,
    format: Format = None,
    formats: Annotated[bool, Option("--formats", help="Also write and score every other format.")] = False,
    qdq: Annotated[bool, Option("--qdq", help="Also write the int8 model as QDQ ONNX.")] = False,
    max_drop: MaxDrop = None,
) -> None:
    """Rewrite, convert to int8 TFLite, and score each pass."""
    output = output or _named(model, "int8")
    with _working():
        result = qsurgeon.apply(
            recipe, model, output=output, score=not no_score, ablate=ablate, formats=formats, qdq=qdq,
            calib=calib, eval=eval, labels=labels, input_shape=input_shape,
            io=io, target=target, format=format, max_drop=max_drop,
        )  # fmt: skip
    _finish(result, output)


@app.command()
def compare(
    recipes: Annotated[list[str], Argument(metavar="RECIPE RECIPE...", help="Files or built-in names.")],
    model: ModelPath,
    output: Output = None,
    calib: Calib = None,
    eval: Eval = None,
    labels: Labels = None,
    input_shape: Shape = None,
    io: Io = None,
    target: Target = None,
    format: Format = None,
    max_drop: MaxDrop = None,
    scheduler: Scheduler = None,
) -> None:
    """Score several recipes on the same samples, with paired differences."""
    output = output or _named(model, "comparison")
    with _working():
        result = qsurgeon.compare(
            recipes, model, output=output, scheduler=scheduler,
            calib=calib, eval=eval, labels=labels, input_shape=input_shape,
            io=io, target=target, format=format, max_drop=max_drop,
        )  # fmt: skip
    _finish(result, output)


@app.command()
def search(
    model: ModelPath,
    output: Output = None,
    recipe: Settings = None,
    calib: Calib = None,
    eval: Eval = None,
    labels: Labels = None,
    input_shape: Shape = None,
    budget: Annotated[float, Option(metavar="SECONDS", help="How long to look.")] = 600,
    max_drop: Annotated[
        float | None, Option(metavar="POINTS", help="Find the fastest recipe that stays this near to float.")
    ] = None,
    io: Io = None,
    target: Target = None,
    format: Format = None,
    scheduler: Scheduler = None,
) -> None:
    """Find the best recipe within a time budget, and write it."""
    output = output or _named(model, "search")
    with _working():
        result = qsurgeon.search(
            model, recipe or (), output=output, budget=budget, scheduler=scheduler,
            calib=calib, eval=eval, labels=labels, input_shape=input_shape,
            io=io, target=target, format=format, max_drop=max_drop,
        )  # fmt: skip
    _finish(result, output)


@app.command()
def diagnose(
    model: ModelPath,
    output: Output = None,
    recipe: Annotated[
        str | None,
        Option("--recipe", metavar="RECIPE", help="Gives the input and task. Its passes run first."),
    ] = None,
    calib: Calib = None,
    eval: Probes = None,
    labels: Labels = None,
    input_shape: Shape = None,
    target: Target = None,
) -> None:
    """Find where int8 breaks the model, why, and which pass fixes it."""
    output = output or _named(model, "diagnosis")
    with _working():
        result = qsurgeon.diagnose(
            model, recipe or (), output=output,
            calib=calib, eval=eval, labels=labels, input_shape=input_shape, target=target,
        )  # fmt: skip
    _finish(result, output)


@app.command()
def verify(
    a: Annotated[Path, Argument(metavar="A", help="An ONNX model, a .tflite, or a folder from apply.")],
    b: Annotated[Path | None, Argument(metavar="[B]", help="Another of those.")] = None,
    output: Output = None,
    recipe: Settings = None,
    calib: Calib = None,
    eval: Probes = None,
    labels: Labels = None,
    input_shape: Shape = None,
    max_drop: Annotated[
        float | None, Option(metavar="POINTS", help="Exit 1 if B scores more than this below A.")
    ] = None,
    pair: Annotated[
        list[str] | None, Option(metavar="A_NAME=B_NAME", help="Tensors that correspond. Repeatable.")
    ] = None,
    layout: Annotated[
        Literal["nhwc", "onnx"] | None, Option(help="Of a .tflite's 4-D tensors, if shapes do not show it.")
    ] = None,
) -> None:
    """Compare two models on the same samples, or check one .tflite."""
    output = output or _named(b or a, "verified")
    with _working():
        result = qsurgeon.verify(
            a, b, recipe=recipe or (), pairs=pair or (), layout=layout, output=output,
            calib=calib, eval=eval, labels=labels, input_shape=input_shape, max_drop=max_drop,
        )  # fmt: skip
    _finish(result, output)


@app.command(context_settings={"allow_extra_args": True})
def cut(
    context: typer.Context,
    model: ModelPath,
    at: Annotated[list[str], Option(metavar="NAME...", help="The nodes or tensors to end at.")],
    output: OutputFile = None,
    input_shape: Shape = None,
) -> None:
    """Write the model up to some nodes or tensors."""
    output = output or _named(model, "cut.onnx")
    with _working():
        result = qsurgeon.cut(model, [*at, *context.args], output=output, input_shape=input_shape)
    terminal.show(result.to_json(), output)


@app.command()
def init(model: ModelPath, output: OutputFile = None, input_shape: Shape = None) -> None:
    """Write a commented starter recipe for a model."""
    output = output or Path(f"{model.stem}.yaml")
    with _working():
        result = qsurgeon.init(model, output=output, input_shape=input_shape)
    terminal.show(result.to_json(), output)


@app.command()
def demo(output: Annotated[Path, Option("--output", "-o", metavar="DIR")] = Path("qsurgeon-demo")) -> None:
    """Repair and score a small synthetic detector, offline."""
    with _working():
        result = qsurgeon.demo(output=output)
    _finish(result, output)


@app.command()
def passes(
    schema: Annotated[bool, Option("--schema", help="Print the JSON Schema of a recipe instead.")] = False,
) -> None:
    """List the passes, their options, and the built-in recipes."""
    with _working():
        from qsurgeon import catalogue
        from qsurgeon.output import json_bytes

        found: dict[str, Any] = catalogue.schema() if schema else catalogue.listing()
    if schema:
        typer.echo(json_bytes(found), nl=False)
    else:
        terminal.show({"command": "passes", **found})


def _named(model: Path, suffix: str) -> Path:
    return Path(f"{model.resolve().name if model.is_dir() else model.stem}-{suffix}")


@contextmanager
def _working() -> Iterator[None]:
    """Show progress, and turn a failure into its message and exit status."""
    try:
        with terminal.progress_bars() as listener, qsurgeon.listening(listener):
            yield
    except (QsurgeonError, OSError) as error:
        terminal.complain(str(error))
        raise typer.Exit(2 if isinstance(error, Refused | OSError) else 1) from None


def _finish(result: "Result", folder: Path) -> None:
    terminal.show(result.report, folder)
    raise typer.Exit(0 if result.ok else 1)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        # A tensor name must not end the run on a console that cannot show it.
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    app(prog_name="qsurgeon")
