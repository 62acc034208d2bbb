"""`rl-train score`: checks all that it can, then streams a file through a grader."""

import contextlib
import itertools
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path

from rl_train_slime.data.earlier_outputs import SCORED, left_out_of
from rl_train_slime.data.outputs import has_only_json_rows
from rl_train_slime.data.reading import is_pipe
from rl_train_slime.engines.grading import grader_for
from rl_train_slime.files import is_same_file, write_text
from rl_train_slime.progress import progress, say
from rl_train_slime.rewards import Grader, Status, Verdict, check_ready
from rl_train_slime.rewards.addresses import JUDGE_CHECK_VARIABLE
from rl_train_slime.scoring.destination import checked_outputs, writing_to
from rl_train_slime.scoring.outage import Outage
from rl_train_slime.scoring.rows import Row, read_rows
from rl_train_slime.scoring.settings import check_against, grading_recipe
from rl_train_slime.scoring.summary import Summary

_Graded = tuple[Row, list[Verdict]]
"""The reward's verdict, and then that of --against."""


def score_file(file: Path, out: Path, reward: str, overrides: Sequence[str], against: str | None = None) -> Summary:
    is_in_place = is_same_file(file, out) and has_only_json_rows(file)
    [target] = checked_outputs({"--out": out}, [file], mark=SCORED, is_in_place=is_in_place)
    recipe = grading_recipe(reward, overrides)
    rewards = [reward]
    if against is not None:
        check_against(reward, against)
        rewards.append(against)
    # This command is how one finds out what a doubtful judge does.
    environment = {JUDGE_CHECK_VARIABLE: "warn"} | os.environ | recipe.reward_variables
    for name in rewards:
        check_ready(name, recipe.sandbox.limits, environment)
    left_out = left_out_of(file, [out])
    total = None if is_pipe(file) else sum(1 for _ in read_rows(file, reward, against, left_out))
    say(f"Scoring {file} with {' against '.join(rewards)}" + (f": {total:,} rows." if total else "."))
    summary = Summary(reward, against)
    with contextlib.ExitStack() as stack:
        # No launcher restarts a server here, so the wait for one is the grader's own short one.
        graders = [stack.enter_context(grader_for(recipe, name, default_outage_seconds=None)) for name in rewards]
        graded = _graded(_noting_replaced_columns(read_rows(file, reward, against, left_out)), graders)
        try:
            # Closed here, so that the bar gives the terminal back before any message.
            with writing_to(out), contextlib.closing(_lines(graded, summary, total)) as lines:
                write_text(target, lines)
        except (KeyboardInterrupt, SystemExit):
            say(f"Stopped. {out} was not changed.")
            raise
    say(f"Wrote {out}.")
    return summary


def _lines(graded: Iterable[_Graded], summary: Summary, total: int | None) -> Generator[str, None, None]:
    with progress(total) as advance:
        for row, verdicts in graded:
            summary.add(row.answer, *verdicts)
            advance()
            yield row.scored(*verdicts)


def _graded(rows: Iterator[Row], graders: Sequence[Grader]) -> Iterator[_Graded]:
    rows, *feeds = itertools.tee(rows, 1 + len(graders))
    streams = [grader.stream(row.answer for row in feeds.pop()) for grader in graders]
    outages = [Outage() for _ in graders]
    for row in rows:
        verdicts = [next(stream) for stream in streams]
        yield row, verdicts
        for outage, verdict in zip(outages, verdicts, strict=True):
            outage.note(row.answer, verdict)
        if errors := max(outage.errors if outage.is_plain else 0 for outage in outages):
            break
    else:
        return
    streams.clear()  # Or their feeds would hold on to every later row.
    for grader in graders:
        grader.close()
    # The rest is still written, because the verdicts so far may have taken hours.
    say(f"The grader failed on {errors} answers in a row, so the remaining rows are not graded.")
    skipped = [Verdict(None, Status.ERROR, detail=f"not graded, after {errors} errors in a row")] * len(graders)
    yield from ((row, skipped) for row in rows)


def _noting_replaced_columns(rows: Iterable[Row]) -> Iterator[Row]:
    noted: set[str] = set()
    for row in rows:
        if new := row.replaced - noted:
            noted |= new
            say(f"The rows' own columns of these names are replaced: {', '.join(sorted(new))}.")
        yield row
