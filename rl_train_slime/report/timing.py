"""Where a step's time goes."""

from collections.abc import Sequence
from statistics import fmean

from rl_train_slime.report.run import Run
from rl_train_slime.report.text import for_plotly
from rl_train_slime.report.traces import BLUE, GREEN, GREY, ORANGE, Chart, Trace, rounded

GENERATION, GRADING, TRAINING, OTHER = "generation", "grading", "training", "other"
COLOURS = {GENERATION: BLUE, GRADING: ORANGE, TRAINING: GREEN, OTHER: GREY}
TIMING_KEYS = ("seconds", "rollout_seconds", "train_seconds", "grading_seconds", "grading_tail_seconds")


def time_bars(run: Run) -> dict[str, dict[str, float]]:
    """Mean seconds in each part of a step. Parts that ran at the same time are in separate bars."""
    recorded = {key: values for key in TIMING_KEYS if (values := run.known(key))}
    # Means over different steps would not add up.
    steps = [step for step in run.steps if all(step in values for values in recorded.values())]
    if not recorded or not steps:
        return {}
    mean = {key: fmean(values[step] for step in steps) for key, values in recorded.items()}
    grading = mean.get("grading_tail_seconds", mean.get("grading_seconds"))
    parts: dict[str, float] = {}
    if "rollout_seconds" in mean:
        parts[GENERATION] = max(0.0, mean["rollout_seconds"] - (grading or 0))
    if grading is not None:
        parts[GRADING] = grading
    training = {TRAINING: mean["train_seconds"]} if "train_seconds" in mean else {}
    if run.asynchronous:
        if training and "seconds" in mean:
            training[OTHER] = max(0.0, mean["seconds"] - mean["train_seconds"])
        bars = {f"{run.label}: rollout": parts, f"{run.label}: training": training}
        return {name: bar for name, bar in bars.items() if bar}
    parts |= training
    if "seconds" in mean:
        parts[OTHER] = max(0.0, mean["seconds"] - sum(parts.values()))
    return {run.label: parts}


def time_chart(runs: Sequence[Run]) -> Chart:
    traces = [
        _bar(run, name, part, seconds, sum(parts.values()))
        for run in runs
        for name, parts in time_bars(run).items()
        for part, seconds in parts.items()
    ]
    caption = "Mean seconds. Other is weight sync, saving, evaluation and any part that the run did not time."
    if any(run.asynchronous for run in runs):
        caption += (
            " An asynchronous run's two bars overlap in time, and its training bar, with waiting, is the whole step."
        )
    layout = {
        "barmode": "stack",
        "showlegend": True,
        "hovermode": "closest",
        "bargap": 0.45,
        "uniformtext": {"mode": "hide", "minsize": 11},
        "xaxis": {"title": {"text": "seconds"}},
        "yaxis": {"type": "category", "autorange": "reversed", "showgrid": False},
    }
    return Chart("Where a step's time goes", caption, traces, layout, by_step=False)


def _bar(run: Run, name: str, part: str, seconds: float, total: float) -> Trace:
    bar = {
        "type": "bar",
        "orientation": "h",
        "name": part,
        "legendgroup": part,
        "x": [rounded(seconds)],
        "y": [for_plotly(name)],
        "text": [f"{seconds / total:.0%}" if total and not run.asynchronous else f"{seconds:,.1f} s"],
        "textposition": "inside",
        "textangle": 0,
        "insidetextanchor": "middle",
        "hovertemplate": "%{x:,.3~r} s",
        "marker": {"color": COLOURS[part], "line": {"color": "white", "width": 1}},
    }
    return Trace(run.index, bar)
