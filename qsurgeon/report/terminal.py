"""Progress bars and results on a terminal. Text goes in as `Text`, so that no name is read as markup."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich import box, progress, table
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from qsurgeon.progress import Listener
from qsurgeon.report.blocks import Json, Lines, Table
from qsurgeon.report.summaries import summarize

STYLES = {"": "", "good": "green", "bad": "red", "quiet": "dim", "strong": "bold"}
# What a pipe or a log file gets: wide enough that no row is folded.
PIPE_WIDTH = 160


@contextmanager
def progress_bars() -> Iterator[Listener]:
    console = Console(stderr=True)
    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    bars = progress.Progress(
        *columns, console=console, transient=True, refresh_per_second=5, disable=not console.is_terminal
    )
    tasks: dict[str, progress.TaskID] = {}

    def listen(label: str, done: float, total: float) -> None:
        if label not in tasks:
            tasks[label] = bars.add_task(label, total=None)
        # Work that is one piece has no share done, so its bar pulses.
        bars.update(tasks[label], completed=done, total=None if total == 1 else total)
        if done >= total:
            bars.remove_task(tasks.pop(label))

    with bars:
        bars.add_task("Working", total=None)
        yield listen


def complain(message: str) -> None:
    Console(stderr=True).print(Text.assemble(("Error: ", "bold red"), message), soft_wrap=True)


def show(report: Json, written: Path | None = None) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    summary = summarize(report)
    for block in summary.blocks:
        if block.title:
            console.print(Text(block.title, "bold"))
        if isinstance(block, Table):
            _table(console, block)
        else:
            _lines(console, block)
        console.print()
    console.print(Text(summary.headline, "bold"), soft_wrap=True)
    for failure in report.get("failures", ()):
        console.print(Text.assemble(("Failed: ", "bold red"), failure), soft_wrap=True)
    if written:
        page = f". The full report is {written / 'report.html'}" if written.is_dir() else ""
        console.print(Text(f"Wrote {written}{page}"), soft_wrap=True)


def _table(console: Console, block: Table) -> None:
    grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for index, name in enumerate(block.header):
        numeric = block.is_numeric(index)
        grid.add_column(Text(name), justify="right" if numeric else "left", overflow="fold")
    for row in block.cells:
        grid.add_row(*(Text(cell.text, STYLES[cell.tone]) for cell in row))
    console.print(grid)
    if block.caption:
        console.print(Text(block.caption, "dim"))


def _lines(console: Console, block: Lines) -> None:
    for line in block.lines:
        text = Text(line, STYLES[block.tone])
        if console.is_terminal:
            console.print(Padding(text, (0, 0, 0, 2), expand=False))
        else:
            console.print(Text("  ") + text, soft_wrap=True)
