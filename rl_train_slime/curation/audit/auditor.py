"""Puts every check to a stream of rows, in parallel, and gives the findings back in order."""

import contextlib
import os
import re
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from rl_train_slime.curation.audit.faults import Fault, Findings
from rl_train_slime.curation.audit.lengths import PromptLimit
from rl_train_slime.curation.audit.overlap import HeldOut
from rl_train_slime.curation.audit.probes import Prober
from rl_train_slime.curation.references import reference_of
from rl_train_slime.data import fingerprints
from rl_train_slime.data.interface import interface_of
from rl_train_slime.data.rows import Row, text_of
from rl_train_slime.errors import some_of
from rl_train_slime.recipes import Recipe
from rl_train_slime.rewards import Grader
from rl_train_slime.rewards.catalogue import MODEL_REWARD, TEST_REWARDS
from rl_train_slime.rewards.cores import available_cores
from rl_train_slime.rewards.expectations import UNREADABLE, Expectations, expectations_of
from rl_train_slime.rewards.mix import parts_of

DEFAULT_REPEATS = 5
SLOW_SHARE = 0.25
"""Of the time limit. A policy's right answer is often several times slower than the reference."""
_READ_AHEAD_A_WORKER = 64
_MOST_ERRORS_IN_A_ROW = 20

T = TypeVar("T")


@dataclass(frozen=True)
class Checks:
    reward: str | None
    """One part, or None to run nothing."""
    held_out: HeldOut
    limit: PromptLimit | None = None
    repeats: int = DEFAULT_REPEATS
    slow_seconds: float | None = None


def judging_part(reward: str) -> str | None:
    """The part of a reward that says whether an answer is right. A reward model has only an opinion."""
    parts = [part for part in parts_of(reward) if part != MODEL_REWARD]
    return min(parts, key=lambda part: part not in TEST_REWARDS, default=None)


class Auditor:
    def __init__(self, checks: Checks, prober: Prober | None, pool: ThreadPoolExecutor, workers: int) -> None:
        self._checks, self._prober, self._pool = checks, prober, pool
        self._read_ahead = _READ_AHEAD_A_WORKER * workers
        self._first_with: dict[int, str] = {}
        self._errors_in_a_row = 0

    def audit(
        self, items: Iterable[T], named_row: Callable[[T], tuple[str, Row | None]]
    ) -> Iterator[tuple[T, Findings]]:
        pending: deque[tuple[T, Findings, Future[Findings] | None]] = deque()
        for item in items:
            name, row = named_row(item)
            pending.append((item, *self._start(name, row)) if row else (item, {}, None))
            if len(pending) > self._read_ahead:
                yield _finished(*pending.popleft())
        while pending:
            yield _finished(*pending.popleft())

    def _start(self, name: str, row: Row) -> tuple[Findings, Future[Findings] | None]:
        """Parsing stays on this thread, since the filter that hides its warnings is the whole process's."""
        findings = self._checks.held_out.findings(row) | (
            self._checks.limit.findings(row) if self._checks.limit else {}
        )
        if (statement := fingerprints.of_statement(row.prompt)) in self._first_with:
            findings[Fault.DUPLICATE] = f"it has the statement of {self._first_with[statement]}"
        self._first_with.setdefault(statement, name)
        prompt = text_of(row.prompt)
        try:
            expected = expectations_of(row.label, prompt)
        except UNREADABLE:  # The grader will say why.
            expected = Expectations()
        names = interface_of(expected, reference_of(row)).names
        if unnamed := [name for name in names if not re.search(rf"\b{re.escape(name)}\b", prompt)]:
            findings[Fault.UNNAMED] = f"the tests use {some_of(unnamed)}"
        return findings, self._pool.submit(self._probe, self._prober, row, expected) if self._prober else None

    def _probe(self, prober: Prober, row: Row, expected: Expectations) -> Findings:
        if self._errors_in_a_row >= _MOST_ERRORS_IN_A_ROW:  # In an outage each row would wait for its retries.
            return {Fault.GRADER_ERROR: f"not run, after {_MOST_ERRORS_IN_A_ROW} errors in a row"}
        findings = prober.findings(row, expected)
        self._errors_in_a_row = self._errors_in_a_row + 1 if Fault.GRADER_ERROR in findings else 0
        return findings


@contextlib.contextmanager
def auditor_for(
    recipe: Recipe, checks: Checks, environment: Mapping[str, str] = os.environ
) -> Generator[Auditor, None, None]:
    # One thread for each of the grader's workers, so that no run's time includes a wait for its turn.
    workers = recipe.sandbox.workers or available_cores()
    with contextlib.ExitStack() as stack:
        pool, prober = ThreadPoolExecutor(workers), None
        stack.callback(pool.shutdown, cancel_futures=True)
        if checks.reward:
            limits, outage_seconds = recipe.sandbox.limits, recipe.sandbox.outage_seconds
            grader = Grader(
                checks.reward, limits, workers=workers, outage_seconds=outage_seconds, environment=environment
            )
            runs_tests = checks.reward in TEST_REWARDS
            slow_seconds = checks.slow_seconds or SLOW_SHARE * limits.cpu_seconds
            prober = Prober(
                stack.enter_context(grader),
                runs_tests,
                checks.repeats,
                slow_seconds,
                runs_tests or recipe.model.thinking,
            )
        yield Auditor(checks, prober, pool, workers)


def _finished(item: T, findings: Findings, probed: Future[Findings] | None) -> tuple[T, Findings]:
    found = findings | (probed.result() if probed else {})
    return item, {fault: found[fault] for fault in Fault if fault in found}
