"""report.html: one file that needs no network and runs no script."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from qsurgeon.report import charts
from qsurgeon.report.blocks import Json, Table, plural
from qsurgeon.report.summaries import summarize


def render(report: Json, figures: Json) -> str:
    """The page for a report. `figures` may hold `errors`, `channels` and `predictions`."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["table"] = lambda block: isinstance(block, Table)
    environment.filters["plural"] = plural
    summary = summarize(report)
    figures = {**summary.figures, **figures}
    return environment.get_template("page.html").render(
        report=report,
        summary=summary,
        errors=charts.error_lines(figures.get("errors", ())),
        errors_caption=figures.get("errors_caption"),
        channels=[charts.channel_bars(entry) for entry in figures.get("channels", ())],
        predictions=figures.get("predictions", ()),
    )
