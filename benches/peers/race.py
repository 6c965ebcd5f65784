"""Races manyfit against its peers. With --publish, rewrites the figures in the docs and the README's chart."""

import argparse
import math
import os
import platform
import re
from pathlib import Path

from jobs import RACES
from track import COSTS, ROOT, SCRATCH, Result

CHARTED = [
    "File to file",
    "Python frames",
    "NumPy arrays",
    "Windows, from Python",
    "Permutation tests",
    "Scans, from Python",
    "Families, from Python",
    "Absorbed effects, from Python",
    "Outliers, from Python",
    "Curves, from Python",
    "Mixed models, from Python",
    "Chosen penalties, from Python",
    "Spark",
]


def machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.processor()}, {os.cpu_count()} cores, {platform.system()}"


def row(result: Result) -> str:
    def shown(ratio: float) -> float:
        return 1 / ratio if result.section == COSTS else ratio

    goal = (
        ""
        if result.goal is None
        else f"{shown(result.goal):g}x" + (" **missed**" if result.ratio < result.goal else "")
    )
    times = " | ".join(f"{1e3 * time:,.{0 if time > 0.01 else 1}f}" for time in (result.seconds, result.rival_seconds))
    return f"| {result.job} | {result.rival} | {times} | {shown(result.ratio):.1f}x | {goal} |"


def tables(results: list[Result]) -> str:
    lines = [f"Measured on: {machine()}."]
    for section in dict.fromkeys(result.section for result in results):
        ratio = "cost | at most" if section == COSTS else "speed-up | goal"
        lines += [
            "",
            f"### {section}",
            "",
            f"| job | against | ours, ms | theirs, ms | {ratio} |",
            "|---|---|--:|--:|--:|--:|",
        ]
        lines += [row(result) for result in results if result.section == section]
    return "\n".join(lines)


def chart(results: list[Result]) -> str:
    """Speed-ups on a logarithmic scale, where a bar to the left of 1x is a loss."""
    marks, y = [], 34

    def at(ratio: float) -> float:
        return round(400 + 125 * math.log10(ratio), 1)

    for section in CHARTED:
        marks.append(f'<text x="8" y="{(y := y + 22)}" font-weight="bold">{section}</text>')
        for result in (result for result in results if result.section == section):
            (left, right), rival = sorted([at(1), at(result.ratio)]), re.split(",|'s `", result.rival)[0]
            marks.append(f'<text x="18" y="{(y := y + 17)}">{result.job.replace("`", "")}</text>')
            marks.append(f'<rect x="{left}" y="{y - 10}" width="{right - left:.1f}" height="12" fill="#3b6fb6"/>')
            marks.append(f'<text x="{right + 5}" y="{y}">{result.ratio:.1f}x {rival}</text>')
    grid = [
        f'<path d="M{at(ratio)} 44V{y + 6}" stroke="#ccd2da"/><text x="{at(ratio) - 8}" y="39">{ratio}x</text>'
        for ratio in (1, 10, 100)
    ]
    title = f'<text x="8" y="18" font-size="14" font-weight="bold">Times as fast as the peer ({machine()})</text>'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 860 {y + 14}" font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', title, *grid, *marks, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--only", nargs="+", choices=[race.__name__ for race in RACES])
    choice.add_argument("--publish", action="store_true")
    options = parser.parse_args()
    results = []
    SCRATCH.mkdir(parents=True, exist_ok=True)
    for race in (race for race in RACES if not options.only or race.__name__ in options.only):
        for result in race():
            print(row(result), flush=True)
            results.append(result)
    if options.publish:
        page = ROOT / "docs/performance.md"
        before, _, after = re.split(r"<!-- /?races -->", page.read_text())
        page.write_text(f"{before}<!-- races -->\n{tables(results)}\n<!-- /races -->{after}")
        (ROOT / "docs/speed.svg").write_text(chart(results))


if __name__ == "__main__":
    main()
