"""Each command's result as a headline, tables and lines."""

import json
from collections.abc import Callable
from dataclasses import replace

from qsurgeon.report import applied, findings, variants
from qsurgeon.report.blocks import Block, Json, Lines, Summary, Table


def summarize(report: Json) -> Summary:
    summary = _SUMMARIES[report["command"]](report)
    remarks = [Lines("Notes", report.get("notes", ())), Lines("Warnings", report.get("warnings", ()), "bad")]
    blocks = [b for b in (*summary.blocks, *remarks) if (b.rows if isinstance(b, Table) else b.lines)]
    return replace(summary, blocks=blocks)


def _passes(report: Json) -> Summary:
    blocks: list[Block] = []
    for entry in report["passes"]:
        traits = ["exact" if entry["exact"] else "approximate", *["needs data"] * entry["needs_data"]]
        options = [f"  {_option(option)}" for option in entry["options"]]
        blocks.append(Lines(f"{entry['name']} ({', '.join(traits)})", [entry["summary"], *options]))
    return Summary(f"Built-in recipes: {', '.join(report['recipes'])}", blocks)


def _option(option: Json) -> str:
    default = "required" if option["required"] else f"default {json.dumps(option['default'])}"
    values = f"{' | '.join(option['choices'])}; " if option["choices"] else ""
    return f"{option['name']} ({values}{default}): {option['help']}"


_SUMMARIES: dict[str, Callable[[Json], Summary]] = {
    "apply": applied.summarize,
    "compare": variants.comparison,
    "search": variants.search,
    "diagnose": findings.diagnosis,
    "verify": findings.verification,
    "cut": findings.excerpt,
    "init": findings.starter,
    "passes": _passes,
}
