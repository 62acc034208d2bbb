"""`rl-train score`: checks all that it can, then streams a file through a grader."""

import contextlib
import itertools
import signal
import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path

from rl_train_slime.engines.grading import grader_for
from rl_train_slime.errors import UserError
from rl_train_slime.files import write_text
from rl_train_slime.rewards import Answer, Grader, Status, Verdict, check_ready
from rl_train_slime.scoring.destination import checked_destination
from rl_train_slime.scoring.outage import Outage
from rl_train_slime.scoring.progress import progress
from rl_train_slime.scoring.rows import Row, read_rows
from rl_train_slime.scoring.settings import grading_recipe
from rl_train_slime.scoring.summary import Summary, printable


def score_file(file: Path, out: Path, reward: str, overrides: Sequence[str]) -> Summary:
    """It takes over the process's signals and its limit on integers, so it is for the command alone."""
    sys.set_int_max_str_digits(0)  # Contest problems have answers longer than Python's 4,300 digits.
    _unwind_on_signals()
    recipe = grading_recipe(reward, overrides)
    check_ready(reward, recipe.sandbox.limits)
    target = checked_destination(out)
    total = sum(1 for _ in read_rows(file, reward)) if file.is_file() else None  # A pipe can be read only once.
    _say(f"Scoring {file} with {reward}" + (f": {total:,} rows." if total else "."))
    summary = Summary()
    with grader_for(recipe, reward) as grader:
        graded = _graded(_noting_replaced_columns(read_rows(file, reward)), grader)
        try:
            # Closed here, so that the bar gives the terminal back before any message.
            with contextlib.closing(_lines(graded, summary, total)) as lines:
                write_text(target, lines)
        except OSError as error:
            raise UserError(f"{out} cannot be written: {error.strerror}. It was not changed.") from None
        except (KeyboardInterrupt, SystemExit):
            _say(f"Stopped. {out} was not changed.")
            raise
    _say(f"Wrote {out}.")
    return summary


def _lines(graded: Iterable[tuple[Row, Verdict]], summary: Summary, total: int | None) -> Generator[str, None, None]:
    with progress(total) as advance:
        for row, verdict in graded:
            summary.add(verdict)
            advance()
            yield row.scored(verdict)


def _graded(rows: Iterator[Row], grader: Grader) -> Iterator[tuple[Row, Verdict]]:
    waiting: deque[Row] = deque()

    def answers() -> Iterator[Answer]:
        for row in rows:
            waiting.append(row)
            yield row.answer

    outage = Outage()
    for verdict in grader.stream(answers()):
        row = waiting.popleft()
        yield row, verdict
        outage.note(row.answer, verdict)
        if outage.is_plain:
            break
    else:
        return
    # The rest is still written, because the verdicts so far may have taken hours.
    grader.close()
    _say(f"The grader failed on {outage.errors} answers in a row, so the remaining rows are not graded.")
    skipped = Verdict(None, Status.ERROR, detail=f"not graded, after {outage.errors} errors in a row")
    yield from ((row, skipped) for row in itertools.chain(waiting, rows))


def _noting_replaced_columns(rows: Iterable[Row]) -> Iterator[Row]:
    noted: set[str] = set()
    for row in rows:
        if new := row.replaced - noted:
            noted |= new
            _say(f"The rows' own columns of these names are replaced: {', '.join(sorted(new))}.")
        yield row


def _unwind_on_signals() -> None:
    """By default SIGTERM ends Python at once, which would leave the partial file behind."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup's choice stands.
            signal.signal(number, lambda received, _: sys.exit(128 + received))


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr)
