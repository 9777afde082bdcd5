"""The summaries of `diagnose`, `verify`, `cut` and `init`."""

from qsurgeon.report.blocks import MOST_ROWS, Block, Cell, Json, Lines, Summary, Table, number, plural
from qsurgeon.report.charts import bars, level


def diagnosis(report: Json) -> Summary:
    alarms = [finding for finding in report["findings"] if finding["alarm"]]
    others = [finding for finding in report["findings"] if not finding["alarm"]]
    stages = [
        {"Stage": stage["name"], report["metric"]: number(stage["score"])} for stage in report["stages"]
    ]
    places = [
        {"Place": place["place"], "Cause": place["cause"], "Harm": number(place["harm"])}
        for place in report["places"][:MOST_ROWS]
    ]
    blocks: list[Block] = [
        Lines("Findings, worst first", [f["message"] for f in alarms]),
        Table("Stages", stages),
        Table("Places that harm the outputs most", places, ["Cause"], "Harm is in points of fidelity."),
        Lines("Also seen", [f["message"] for f in others]),
    ]
    fixes = ", ".join(dict.fromkeys(finding["fix"] for finding in alarms if finding["fix"]))
    headline = f"{plural(len(alarms), 'finding')} to act on." if alarms else "Nothing was found to act on."
    levels = [
        level(stage["name"], stage["score"], "after")
        for stage in report["stages"]
        if stage["score"] is not None
    ]
    caption = (
        "The stage at which the score falls tells a conversion bug, weight error and activation error apart."
    )
    chart = bars(levels, report["float"], f"{report['metric']} at each stage", caption) if levels else None
    return Summary(
        headline + (f" Passes that fix them: {fixes}." if fixes else ""), blocks, {}, chart, _figures(report)
    )


def _figures(report: Json) -> Json:
    errors = [
        {"label": label, "tone": tone, "points": [(row["tensor"], row[key]) for row in report["tensors"]]}
        for key, label, tone in (
            ("local", "made at the tensor", "after"),
            ("accumulated", "accumulated", "before"),
        )
    ]
    channels = [
        {**entry, "label": f"step {entry['step']:.3g}", "tone": "before"} for entry in report["channels"]
    ]
    caption = "The error at each tensor, as a share of its float signal."
    return {"errors": errors, "errors_caption": caption, "channels": channels}


def verification(report: Json) -> Summary:
    return _one_file(report) if report["b"] is None else _two_models(report)


def _two_models(report: Json) -> Summary:
    rows = [
        {
            "Output": output["name"],
            "Paired with": "" if output["paired_with"] == output["name"] else output["paired_with"],
            "Largest error": number(output["max_error"], ".3g"),
            "RMS error": number(output["rms_error"], ".3g"),
            "Relative": number(output["relative_error"], ".2%"),
            "Step": number(output["step"], ".3g"),
            "Most steps": number(output["max_steps"], ".1f"),
            "Over 1 step": number(output["beyond_one_step"], ".2%"),
            "Other shape": Cell(str(output["shape_mismatches"] or ""), "bad"),
        }
        for output in report["outputs"]
    ]
    headline = (
        f"{report['metric']} on {plural(report['samples'], 'sample')}: "
        f"{number(report['float'])} for {report['a']}, {number(report['score'])} for {report['b']}."
    )
    return Summary(headline, [Table("", rows, ["Paired with"])])


def _one_file(report: Json) -> Summary:
    differing = [operator for operator in report["operators"] if operator["max_steps"] > 1]
    rows = [
        {
            "Operator": f"{operator['index']} {operator['code']}",
            "Tensor": operator["tensor"],
            "Most steps": Cell(number(operator["max_steps"], "g"), "bad"),
            "Over 1 step": number(operator["beyond_one_step"], ".2%"),
        }
        for operator in differing
    ]
    floats = [{"Operator": code, "Count": str(count)} for code, count in report["float_operators"].items()]
    kind = (
        "is full-integer"
        if report["full_integer"]
        else f"has {plural(len(report['float_tensors']), 'float tensor')}"
    )
    headline = (
        f"{report['a']} {kind}. Of {plural(len(report['operators']), 'recomputed operator')}, "
        f"{len(differing) or 'none'} differ by more than a step."
    )
    return Summary(
        headline, [Table("Operators in float", floats), Table("Operators that differ", rows, ["Tensor"])]
    )


def excerpt(report: Json) -> Summary:
    rows = [{"Output": o["name"], "Shape": str(o["shape"]), "Type": o["dtype"]} for o in report["outputs"]]
    headline = f"Kept {plural(report['nodes'], 'node')} and removed {report['removed']}."
    return Summary(headline, [Table("", rows, ["Shape", "Type"])])


def starter(report: Json) -> Summary:
    doubts = [
        {
            "Key": entry["key"],
            "Guess": "" if entry["value"] is None else str(entry["value"]),
            "Check": entry["remark"],
        }
        for entry in report["settings"]
        if not entry["sure"]
    ]
    headline = (
        "Edit the lines marked CHECK before you use image files." if doubts else "Nothing is left open."
    )
    return Summary(headline, [Table("What the model does not settle", doubts, ["Guess", "Check"])])
