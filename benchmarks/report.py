"""A run's results as Markdown."""

from .contenders import CONTENDERS

_FIGURES = {
    "rate": "Per second",
    "p50_ms": "p50, ms",
    "p99_ms": "p99, ms",
    "cpu_us": "Server CPU, µs each",
    "memory_mb": "Memory, MB",
}
_VERDICTS = {True: "met", False: "**not met**", None: ""}


def number(value):
    return f"{value:,.0f}" if abs(value) >= 99.95 or value == int(value) else f"{value:#.3g}"


def title_of(name):
    return CONTENDERS[name].title if name in CONTENDERS else name


def _table(header, alignment, lines):
    rule = ["---:" if side == ">" else "---" for side in alignment]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *lines))


def _measurements(rows):
    lines, previous = [], None
    for row in rows:
        load = f"{row['load_share']:.0%}" if "load_share" in row else ""
        if row["saturated_rounds"]:
            load += f" (saturated in {row['saturated_rounds']} of {len(row['rounds'])})"
        figures = [number(row[name]) if name in row else "" for name in _FIGURES]
        work = "" if row["work"] == previous else row["work"]
        lines.append([work, title_of(row["contender"]), *figures, load])
        previous = row["work"]
    return _table(["Work", "Contender", *_FIGURES.values(), "Load generator"], "<<>>>>>>", lines)


def _findings(findings):
    lines = [
        [f["what"], f"{number(f['value'])} {f['unit']}", f["target"], _VERDICTS[f["met"]]]
        for f in findings
    ]
    return _table(["Figure", "Result", "Target", "Verdict"], "<><<", lines)


def markdown(run):
    cases = run["cases"]
    blocks = ["; ".join(f"{name}: {value}" for name, value in run["setup"].items())]
    for suite in dict.fromkeys(case["suite"] for case in cases):
        blocks.append(f"### {suite.capitalize()}")
        for key, render in (("rows", _measurements), ("findings", _findings)):
            if items := [item for case in cases if case["suite"] == suite for item in case[key]]:
                blocks.append(render(items))
    verdicts = [f["met"] for case in cases for f in case["findings"] if f["met"] is not None]
    if verdicts:
        caveat = "" if run["setup"]["scale"] == 1 else ", but they are set for a scale of 1"
        blocks.append(f"{sum(verdicts)} of {len(verdicts)} targets met{caveat}.")
    blocks += [f"**{case['name']} failed:** {case['error']}" for case in cases if case["error"]]
    return "\n\n".join(blocks)
