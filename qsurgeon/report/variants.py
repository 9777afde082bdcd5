"""The summaries of `compare` and `search`."""

from qsurgeon.report.blocks import (
    Block,
    Cell,
    Json,
    Lines,
    Summary,
    Table,
    cost,
    gain,
    interval,
    number,
    plural,
)
from qsurgeon.report.charts import bars, level


def comparison(report: Json) -> Summary:
    return Summary(report["verdict"], _side_by_side(report), chart=_chart(report))


def search(report: Json) -> Summary:
    held, final = report["held_back"], report["variants"][-1]
    rows: list[dict[str, str | Cell]] = [
        {
            "Trial": Cell(trial["name"], "strong" if trial["name"] == report["chosen"] else ""),
            "Score": number(trial["score"]),
            "From default": gain(trial),
            "95% interval": interval(trial),
            **cost(trial),
        }
        for trial in report["trials"]
    ]
    blocks: list[Block] = [
        Table("Trials", rows, caption=f"{held['metric']} on {plural(held['samples'], 'held-back sample')}."),
        Lines("Not tried within the budget", report["untried"]),
        *_side_by_side(report),
    ]
    headline = (
        f"{report['reason']} It scores {final['score']:.2f} {report['metric']}, against "
        f"{report['float']:.2f} in float. The recipe is recipe.yaml."
    )
    return Summary(headline, blocks, chart=_chart(report))


def _side_by_side(report: Json) -> list[Block]:
    variants = report["variants"]
    scores: list[dict[str, str | Cell]] = [
        {"Recipe": Cell("float", "strong"), "Score": number(report["float"])}
    ]
    scores += [
        {
            "Recipe": variant["name"],
            "Score": number(variant["score"]),
            "From float": gain(variant["from_float"]),
            "95% interval": interval(variant["from_float"]),
            **cost(variant),
            "Operators": str(sum(variant["operators"].values())),
        }
        for variant in variants
    ]
    pairs = [
        {
            "Recipe": pair["second"],
            "Against": pair["first"],
            "Difference": gain(pair),
            "95% interval": interval(pair),
            "Clear": "yes" if pair["clear"] else "no",
        }
        for pair in report["pairs"]
    ]
    codes = dict.fromkeys(code for variant in variants for code in variant["operators"])
    counts = {code: {v["name"]: str(v["operators"].get(code, 0)) for v in variants} for code in codes}
    differing = [{"Operator": code, **row} for code, row in counts.items() if len(set(row.values())) > 1]
    return [
        Table(
            "Scores",
            scores,
            caption=f"{report['metric']} on {plural(report['samples']['evaluation'], 'sample')}.",
        ),
        Table("Paired differences", pairs, ["Against", "Clear"]),
        Table("Operator counts that differ", differing),
        Lines(
            "Passes", [f"{v['name']}: {', '.join(map(_written, v['passes'])) or 'none'}" for v in variants]
        ),
    ]


def _written(step: str | Json) -> str:
    if isinstance(step, str):
        return step
    ((name, options),) = step.items()
    return f"{name}({', '.join(f'{key}={value}' for key, value in options.items())})"


def _chart(report: Json) -> Json:
    rows = [
        level(v["name"], v["score"], "after", [report["float"] + end for end in v["from_float"]["interval"]])
        for v in report["variants"]
    ]
    caption = "Whiskers are 95% intervals of the distance from float."
    return bars([*rows, level("float", report["float"])], report["float"], report["metric"], caption)
