"""Puts everything into one HTML file, which may run its own scripts and load nothing."""

import base64
import hashlib
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from rl_train_slime.report import answers
from rl_train_slime.report.charts import STATUS_COLOURS, sections_of
from rl_train_slime.report.findings import Findings
from rl_train_slime.report.run import Run
from rl_train_slime.report.settings import compared_settings
from rl_train_slime.report.text import short_name
from rl_train_slime.report.traces import colour_of, dash_of, steps_per_point

ASSETS = files(__package__) / "assets"
# Plotly writes styles as it draws, and makes its PNG downloads from data and blob addresses.
POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data: blob:; base-uri 'none'; form-action 'none'"


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<title>Run report: " in file.read(2048)


def render(findings: Sequence[Findings], comparisons: Sequence[str], shelves: Sequence[answers.Shelf]) -> str:
    runs = [each.run for each in findings]
    sections = sections_of(runs)
    scripts = [get_plotlyjs(), _asset("charts.js"), _asset("answers.js")]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"allow_nan": False, "separators": (",", ":"), "default": vars}
    environment.filters |= {"colour": colour_of, "dash": dash_of, "short_name": short_name}
    return environment.from_string(_asset("page.html")).render(
        policy=f"{POLICY}; script-src {' '.join(map(_fingerprint, scripts))}",
        style=_asset("page.css"),
        scripts=scripts,
        written=datetime.now(UTC),
        runs=runs,
        findings=findings,
        comparisons=comparisons,
        sections=sections,
        settings=compared_settings(runs),
        shelves=shelves,
        answer_limits=answers,
        most_steps_per_point=max(steps_per_point(len(run.steps)) for run in runs),
        data={
            "runs": list(map(_run_data, runs)),
            "charts": [chart for section in sections for chart in section.charts],
            "statusColours": STATUS_COLOURS,
            "splitNames": answers.SPLIT_NAMES,
            "shelves": [shelf for shelf in shelves if shelf.steps],
        },
    )


def _run_data(run: Run) -> dict[str, Any]:
    steps = [*run.steps, *(result.step for result in run.evaluations)] or [0]
    return {
        "label": run.label,
        "colour": colour_of(run),
        "firstStep": min(steps),
        "lastStep": max(steps),
        "trainedSteps": run.steps[-1] - run.steps[0] + 1 if run.steps else 0,
    }


def _asset(name: str) -> str:
    return (ASSETS / name).read_text(encoding="utf-8")


def _fingerprint(script: str) -> str:
    # A browser hashes a script after it has made every line end alike.
    parsed = script.replace("\r\n", "\n").replace("\r", "\n")
    return f"'sha256-{base64.b64encode(hashlib.sha256(parsed.encode()).digest()).decode()}'"
