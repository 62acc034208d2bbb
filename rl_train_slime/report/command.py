"""Reads the runs, writes the page, and says the main things in the terminal too."""

import os
from collections.abc import Sequence
from pathlib import Path

from rl_train_slime.errors import UserError, printable
from rl_train_slime.files import write_text
from rl_train_slime.report.answers import shelves_of
from rl_train_slime.report.findings import comparisons, findings_of
from rl_train_slime.report.labels import labels_for
from rl_train_slime.report.page import is_report, render
from rl_train_slime.report.run import load_run
from rl_train_slime.report.traces import MAX_RUNS


def write_report(given: Sequence[Path]) -> str:
    """Returns the text for the terminal."""
    folders = _each_once(given)
    if len(folders) > MAX_RUNS:
        raise UserError(f"One page can tell {MAX_RUNS} runs apart, but {len(folders)} were given. Name fewer.")
    # Not resolved: a link's name is the one that the user chose.
    labels = labels_for([Path(os.path.abspath(folder)) for folder in folders])  # noqa: PTH100
    runs = [load_run(folder, index, labels[index]) for index, folder in enumerate(folders)]
    findings, compared, shelves = [findings_of(run) for run in runs], comparisons(runs), shelves_of(runs)
    page, destination = render(findings, compared, shelves), folders[0] / "report.html"
    try:
        if destination.is_file() and destination.stat().st_size and not is_report(destination):
            raise UserError(f"{destination} is not a run report, so it is not replaced. Move it away.")
        write_text(destination, [page])
    except OSError as error:
        raise UserError(
            f"Cannot write {destination}: {error.strerror}. Put first a run whose folder can take the file."
        ) from None
    lines = []
    for each in findings:
        left_out = [note for shelf in shelves if shelf.run == each.run.index for note in shelf.notes]
        lines.append(f"{each.run.label}: {each.verdict}. {each.headline}")
        lines += [f"  {line}" for line in (f"{each.state}.", *each.warnings, *each.notes, *left_out)]
    lines += [*compared, f"Wrote {destination} ({len(page.encode()) / 10**6:.1f} MB)"]
    return "\n".join(map(printable, lines))


def _each_once(folders: Sequence[Path]) -> list[Path]:
    distinct: dict[str, Path] = {}
    for folder in folders:
        distinct.setdefault(os.path.realpath(folder), folder)
    return list(distinct.values())
