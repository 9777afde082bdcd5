"""The summary of `apply`."""

from qsurgeon.report.blocks import (
    MOST_ROWS,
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
    signed,
    size,
)
from qsurgeon.report.charts import Bar, bars, level


def summarize(report: Json) -> Summary:
    passes, target = report["passes"], report["target"]
    skipped = [f"{entry['name']}: {entry['skipped']}." for entry in passes if entry["skipped"]]
    blocks: list[Block] = [
        _steps(report),
        Lines("Skipped", skipped),
        _parts(report["parts"]),
        _approximations(passes),
        _ablation(passes),
        _formats(report["formats"]),
        _target(target, report["size"] is not None),
    ]
    return Summary(_headline(report), blocks, _tiles(report), _waterfall(report))


def _tiles(report: Json) -> dict[str, Cell]:
    tiles = {
        "Float": Cell(number(report["float"])),
        "No passes": Cell(number(report["baseline"]), "before"),
        "Result": Cell(number(report["final"]), "after"),
        "File": Cell(size(report["size"])),
        "ms, one thread": Cell(number(report["latency_ms"])),
    }
    return {name: cell for name, cell in tiles.items() if cell.text}


def _waterfall(report: Json) -> Json | None:
    if report["final"] is None:
        return None
    rows = [] if report["baseline"] is None else [level("no passes", report["baseline"], "before")]
    for entry in report["passes"]:
        if entry["gain"] is not None and not entry["skipped"]:
            start = entry["score"] - entry["gain"]
            ends = [start + end for end in entry["interval"]] if entry["gain"] else None
            rows.append(
                Bar(entry["name"], start, entry["score"], gain(entry).tone, signed(entry["gain"]), ends)
            )
    rows += [level("result", report["final"], "after"), level("float", report["float"])]
    caption = "Whiskers are 95% paired bootstrap intervals. A grey gain is within the noise."
    return bars(rows, report["float"], f"{report['metric']}, from no passes to float", caption)


def _headline(report: Json) -> str:
    if report["size"] is None:
        return "The model was rewritten but not converted. Add --calib for model.tflite and for scores."
    made = f"{report['format']} TFLite of {size(report['size'])}"
    if report["final"] is None:
        return f"Converted to {made}. It was not scored."
    kept = f" ({report['final'] / report['float']:.1%} kept)" if report["float"] else ""
    before = (
        f"; {report['baseline']:.2f} with no passes"
        if report["passes"] and report["baseline"] is not None
        else ""
    )
    return (
        f"{report['metric']}: {report['final']:.2f} as {made}, {report['float']:.2f} in float{kept}{before}."
    )


def _steps(report: Json) -> Table:
    rows: list[dict[str, str | Cell]] = []
    if scored := report["float"] is not None:
        baseline = {"size": report["baseline_size"], "latency_ms": report["baseline_latency_ms"]}
        rows.append({"Step": Cell("float", "strong"), "Score": number(report["float"])})
        rows.append(
            {"Step": Cell("no passes", "strong"), "Score": number(report["baseline"]), **cost(baseline)}
        )
    for entry in report["passes"]:
        name = entry["name"] + ("*" if entry["for_target"] else "")
        rows.append(
            {
                "Step": Cell(name, "" if entry["matched"] else "quiet"),
                "Sites": "skipped" if entry["skipped"] else str(entry["matched"]),
                "Score": number(entry["score"]),
                "Gain": gain(entry),
                "95% interval": interval(entry),
                "Of gap": number(entry["share"], ".0%"),
                **cost(entry),
            }
        )
    captions = (
        [f"{report['metric']} on {plural(report['samples']['evaluation'], 'sample')}."] if scored else []
    )
    if any(entry["for_target"] for entry in report["passes"]):
        captions.append(f"* Added for the target {report['target']['target']}.")
    return Table("", rows, caption=" ".join(captions))


def _parts(parts: Json) -> Table:
    """A task-free score by output and channel group, the worst first."""
    worst = sorted(parts.items(), key=lambda item: item[1]["final"])[:MOST_ROWS]
    rows = [
        {"Part": name, "No passes": number(part["baseline"]), "Result": number(part["final"])}
        for name, part in worst
    ]
    return Table("Fidelity of each part", rows if len(rows) > 1 else [])


def _approximations(passes: list[Json]) -> Table:
    rows = [
        {
            "Pass": entry["name"],
            "Float score": number(entry["float_score"]),
            "Float change": gain(entry["float_change"]),
            "95% interval": interval(entry["float_change"]),
            "Quantization effect": signed(entry["int8_effect"]),
        }
        for entry in passes
        if entry["float_change"]
    ]
    return Table("Passes that change the float model", rows)


def _ablation(passes: list[Json]) -> Table:
    rows = [
        {
            "Pass": entry["name"],
            "Score without": number(entry["ablation"]["score"]),
            "It adds": gain(entry["ablation"]),
            "95% interval": interval(entry["ablation"]),
        }
        for entry in passes
        if entry["ablation"]
    ]
    return Table("Leaving one pass out", rows)


def _formats(formats: list[Json]) -> Table:
    rows = [
        {
            "Format": entry["format"],
            "File": entry["file"] or Cell("not written", "bad"),
            "Score": number(entry["score"]),
            "From float": gain(entry),
            "95% interval": interval(entry),
            **cost(entry),
        }
        for entry in formats
    ]
    return Table("Formats", rows, words=["File"])


def _target(target: Json, converted: bool) -> Lines:
    if target["target"] == "litert" or not converted:
        return Lines("", [])
    count = len(target["fallbacks"])
    verdict = (
        f"{plural(count, 'operator')} would fall back to the CPU"
        if count
        else "Nothing falls back to the CPU"
    )
    lines = [f"{entry['node']} as {entry['operator']}: {entry['reason']}" for entry in target["fallbacks"]]
    return Lines(f"Target {target['target']}", [f"{verdict}. {target['method']}", *lines])
