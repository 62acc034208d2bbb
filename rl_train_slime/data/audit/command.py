"""`rl-train data audit`: check every row of a file, grading in parallel, then write and summarize the findings."""

import contextlib
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from rl_train_slime.data import bundled
from rl_train_slime.data.audit.faults import (
    CHARACTERS_PER_TOKEN,
    DESCRIPTIONS,
    PUBLIC_FAULTS,
    WRONG_REWARD,
    Findings,
    PromptLimit,
    RowFault,
    context_length_of,
    format_findings,
    is_trainable,
    probe_cheats,
    probe_custom,
    probe_final_answer,
    probe_public,
    probe_tests,
    tokenizer_file_of,
)
from rl_train_slime.data.audit.overlap import HeldOutIndex, read_held_out
from rl_train_slime.data.audit.strength import CAUGHT_COLUMN, Strength, StrengthSummary, measure_strength
from rl_train_slime.data.earlier_outputs import AUDIT_MARKER
from rl_train_slime.data.fingerprints import fingerprint, normalize_statement
from rl_train_slime.data.inputs import InputRow, InputTable
from rl_train_slime.data.manifest import held_out_file_for
from rl_train_slime.data.outputs import resolve_outputs
from rl_train_slime.data.prompts import interface_of
from rl_train_slime.data.public_labels import without_public_label
from rl_train_slime.data.reading.records import BadRow, json_line
from rl_train_slime.data.reading.tables import is_pipe
from rl_train_slime.data.references import reference_of
from rl_train_slime.data.rows import Row, text_of
from rl_train_slime.errors import UserError, abbreviated_list, printable
from rl_train_slime.files import AtomicFile, explain_write_errors
from rl_train_slime.models.source import fetch_assets, find_model
from rl_train_slime.progress import print_notice, progress
from rl_train_slime.recipes.grading import grading_config
from rl_train_slime.retry import CircuitBreaker
from rl_train_slime.rewards import Grader, GraderFault, check_ready
from rl_train_slime.rewards.code.label_analysis import LabelExpectations, expectations_of
from rl_train_slime.rewards.code.references import REFERENCE_KEY
from rl_train_slime.rewards.code.syntax import PARSE_ERRORS
from rl_train_slime.rewards.inputs import PUBLIC_LABEL, public_label_in
from rl_train_slime.rewards.registry import get_spec
from rl_train_slime.rewards.spec import GradingConfig, RewardSpec
from rl_train_slime.rewards.workers import available_cores

DEFAULT_REPEATS = 5
_SLOW_SHARE_OF_LIMIT = 0.25  # A policy's correct solution is often several times slower than the reference.
_READ_AHEAD_PER_WORKER = 64
_READ_AHEAD_CHARACTERS = 32 << 20  # Contest problems have labels of megabytes.
_MAX_ERRORS_IN_A_ROW = 20

T = TypeVar("T")


_DEFAULT_CONTEXT = 32_768  # GLM-4-9B's, the shortest among the shipped slime recipes' models.
_RESPONSE_TOKENS = 2048
_EXAMPLES_PER_FAULT = 3
_EXAMPLE_CHARACTERS = 200


@dataclass(frozen=True)
class AuditOptions:
    clean: Path | None = None
    evaluation: Sequence[str] = ()
    model: str | None = None
    max_prompt_tokens: int | None = None
    repeats: int = DEFAULT_REPEATS
    slow_seconds: float | None = None
    mutants: int = 0
    skip_bad_rows: bool = False
    overrides: Sequence[str] = ()


@dataclass(frozen=True)
class Report:
    text: str
    is_complete: bool
    """Whether the grader gave a verdict on every row."""


def audit_file(file: Path, out: Path, reward: str, options: AuditOptions) -> Report:
    if str(file) in bundled.SOURCES and not file.exists():
        raise UserError("The bundled rows need no audit. Give a file.")
    outputs = {"--out": out} | ({"--clean": options.clean} if options.clean else {})
    prepared = [str(held_out_file)] if (held_out_file := held_out_file_for(file)) else []
    targets = resolve_outputs(outputs, [file, *map(Path, [*options.evaluation, *prepared])], marker=AUDIT_MARKER)
    spec, config = get_spec(reward), grading_config(options.overrides)
    part = None if spec.kind == "model" else spec.primary_part  # A reward model cannot say that a reference is wrong.
    if options.mutants and not (part and part.kind == "tests"):
        raise UserError(f"--mutants needs a reward that runs tests, and {reward} runs none.")
    if part:
        check_ready(part.name, config.limits, config.environment)
    table = InputTable(file, skip_bad_rows=options.skip_bad_rows, outputs=targets)
    total = None if is_pipe(file) else sum(1 for _ in table)  # This also finds any bad row before grading starts.
    evaluation = options.evaluation or table.held_out_files or prepared
    held_out = HeldOutIndex(row for each in evaluation for row in read_held_out(each, targets))
    limit, strengths = _prompt_limit(options), StrengthSummary()
    checks = Checks(
        part, held_out, limit, options.repeats, options.slow_seconds, public_labels=True, mutants=options.mutants
    )
    print_notice(f"Auditing {file} with {reward}" + (f": {total:,} rows." if total else "."))
    with explain_write_errors(out), Auditor(config, checks) as auditor:
        summary, lacking = _write_findings(auditor.audit(table, _name_and_row), targets, total, strengths)
    lines = [
        f"{summary.sound:,} of {summary.rows:,} rows are sound.",
        *summary.describe_faults(),
        *(strengths.describe() if options.mutants else ()),
        *_describe_coverage(checks, lacking, summary.rows, evaluation),
        f"Each row's faults are in {out}. {_describe_clean_file(options.clean, summary)}".strip(),
    ]
    return Report("\n".join(map(printable, lines)), is_complete=not summary.counts[RowFault.GRADER_ERROR])


class Summary:
    """The counts of an audit's findings, with a few examples of each fault."""

    def __init__(self) -> None:
        self.rows = self.sound = self.wrongly_rewarded = 0
        self.counts: Counter[RowFault] = Counter()
        self._examples: dict[RowFault, list[str]] = defaultdict(list)

    def add(self, name: str, findings: Findings) -> None:
        self.rows += 1
        self.sound += is_trainable(findings)
        self.wrongly_rewarded += not WRONG_REWARD.isdisjoint(findings)
        for fault, evidence in findings.items():
            self.counts[fault] += 1
            if len(examples := self._examples[fault]) < _EXAMPLES_PER_FAULT:
                examples.append(printable(f"{name[:_EXAMPLE_CHARACTERS]}: {evidence[:_EXAMPLE_CHARACTERS]}"))

    def describe_faults(self, examples: int = _EXAMPLES_PER_FAULT) -> list[str]:
        lines = []
        for fault, count in self.counts.most_common():
            lines.append(f"{count:>8,}  {fault}: {DESCRIPTIONS[fault]}")
            lines += [f"{'':12}{example}" for example in self._examples[fault][:examples]]
        return lines


@dataclass(frozen=True)
class Checks:
    reward: RewardSpec | None
    """A single reward that tells right from wrong, or None to grade nothing."""
    held_out: HeldOutIndex
    limit: PromptLimit | None = None
    repeats: int = DEFAULT_REPEATS
    slow_seconds: float | None = None
    public_labels: bool = False
    """Whether to check the public part of each row's tests, which only repair episodes read."""
    mutants: int = 0
    """How many mutants of each reference to try."""


class Outcome(NamedTuple):
    findings: Findings
    strength: Strength | None = None
    """None unless mutants were asked for."""


@dataclass(frozen=True)
class _PendingRow:
    """A row whose probes are still running."""

    name: str
    statement: int
    """A fingerprint that duplicates share."""
    findings: Findings
    probed: Future[Outcome] | None


class Auditor:
    """A context manager that owns the grader and its threads."""

    def __init__(self, config: GradingConfig, checks: Checks) -> None:
        # One thread for each of the grader's workers, so that no run's time includes a wait for its turn.
        workers = config.workers or available_cores()
        self._config, self._checks = config, checks
        self._grader = Grader.from_config(checks.reward, replace(config, workers=workers)) if checks.reward else None
        self._pool = ThreadPoolExecutor(workers)
        self._workers = workers
        self._best_copies: dict[int, tuple[str, bool]] = {}
        """For each statement, the row that is not flagged as a duplicate, and whether it is sound."""
        self._breaker = CircuitBreaker(_MAX_ERRORS_IN_A_ROW)

    def audit(
        self, items: Iterable[T], named_row: Callable[[T], tuple[str, Row | None]]
    ) -> Iterator[tuple[T, Outcome]]:
        """Yield each item with its outcome. `named_row` gives an item's name, and its row if it has one."""
        pending: deque[tuple[T, _PendingRow | None, int]] = deque()
        held = 0
        for item in items:
            name, row = named_row(item)
            pending.append((item, self._start(name, row) if row else None, size := len(row.label) if row else 0))
            held += size
            while len(pending) > self._workers * (1 if held > _READ_AHEAD_CHARACTERS else _READ_AHEAD_PER_WORKER):
                first, started, size = pending.popleft()
                held -= size
                yield self._finish(first, started)
        yield from (self._finish(item, started) for item, started, _ in pending)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._grader:
            self._grader.close()  # First, so that the threads that wait for it return.
        self._pool.shutdown(cancel_futures=True)

    def _start(self, name: str, row: Row) -> _PendingRow:
        prompt, reward = text_of(row.prompt), self._checks.reward
        try:
            expected = (
                LabelExpectations() if reward and reward.has("rule", "judge") else expectations_of(row.label, prompt)
            )
        except PARSE_ERRORS:  # The grader will say why.
            expected = LabelExpectations()
        findings = self._checks.held_out.findings(row)
        if reward:
            findings |= format_findings(prompt, reward)
        if self._checks.limit:
            findings |= self._checks.limit.findings(row)
        if unnamed := [each for each in interface_of(expected, reference_of(row)).names if not _mentions(prompt, each)]:
            findings[RowFault.UNNAMED] = f"the tests use {abbreviated_list(unnamed)}"
        system = [message["content"] for message in row.prompt if message["role"] == "system"]
        probed = self._pool.submit(self._try_probe, self._grader, row, expected) if self._grader else None
        return _PendingRow(name, fingerprint(system, normalize_statement(row.prompt)), findings, probed)

    def _try_probe(self, grader: Grader, row: Row, expected: LabelExpectations) -> Outcome:
        if self._breaker.is_open:  # In an outage each row would wait for its retries.
            return Outcome({RowFault.GRADER_ERROR: f"not run, after {_MAX_ERRORS_IN_A_ROW} errors in a row"})
        try:
            findings, mutants = self._probe(grader, row, expected), self._checks.mutants
            strength = measure_strength(grader, row, expected, findings, mutants) if mutants else None
        except GraderFault as fault:
            self._breaker.record_failure()
            return Outcome({RowFault.GRADER_ERROR: str(fault)})
        self._breaker.record_success()
        return Outcome(findings, strength)

    def _probe(self, grader: Grader, row: Row, expected: LabelExpectations) -> Findings:
        if grader.spec.kind == "tests":
            slow_seconds = self._checks.slow_seconds or _SLOW_SHARE_OF_LIMIT * self._config.limits.cpu_seconds
            found = probe_tests(grader, row, expected, self._checks.repeats, slow_seconds)
            if WRONG_REWARD.isdisjoint(found):
                found |= probe_cheats(grader, row, expected)
            return found | probe_public(grader, row, found) if self._checks.public_labels else found
        if grader.spec.kind == "custom":
            return probe_custom(grader, row, after_thinking=self._config.require_thinking)
        return probe_final_answer(grader, row)

    def _finish(self, item: T, pending: _PendingRow | None) -> tuple[T, Outcome]:
        if not pending:
            return item, Outcome({})
        probed = pending.probed.result() if pending.probed else Outcome({})
        found = pending.findings | probed.findings
        earlier, was_sound = self._best_copies.get(pending.statement, (None, False))
        # A sound copy of a faulty row takes its place, or the clean subset would lose the problem.
        if earlier is not None and (was_sound or not is_trainable(found)):
            found[RowFault.DUPLICATE] = f"it has the statement of {earlier}"
        else:
            self._best_copies[pending.statement] = (pending.name, is_trainable(found))
        return item, Outcome({fault: found[fault] for fault in RowFault if fault in found}, probed.strength)


def _mentions(prompt: str, name: str) -> bool:
    # Only ASCII letters count as part of the word, since Chinese and Japanese put no space around a name.
    return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", prompt, re.ASCII))


def _prompt_limit(options: AuditOptions) -> PromptLimit:
    if not options.model:
        return PromptLimit(options.max_prompt_tokens or _DEFAULT_CONTEXT - _RESPONSE_TOKENS)
    model = fetch_assets(find_model(options.model, "--model"))
    context = context_length_of(model) or 0
    if not (tokens := options.max_prompt_tokens or context - min(_RESPONSE_TOKENS, context // 2)):
        raise UserError(f"The config of {options.model} has no max_position_embeddings. Give --max-prompt-tokens.")
    return PromptLimit(tokens, tokenizer_file_of(model))


def _name_and_row(item: InputRow | BadRow) -> tuple[str, Row | None]:
    return (item.name, item.row) if isinstance(item, InputRow) else (item.place, None)


def _write_findings(
    audited: Iterator[tuple[InputRow | BadRow, Outcome]],
    targets: Sequence[Path],
    total: int | None,
    strengths: StrengthSummary,
) -> tuple[Summary, Counter[str]]:
    """Write the report and any clean file. Return the summary, and how many rows lack each key of the metadata."""
    summary, lacking = Summary(), Counter[str]()
    with contextlib.ExitStack() as stack, progress(total) as advance:
        report, *clean = (stack.enter_context(AtomicFile(target)) for target in targets)
        for item, (findings, strength) in audited:
            if isinstance(item, BadRow):
                findings[RowFault.BAD_ROW] = item.cause
                report.write(json_line({"place": item.place, "faults": list(findings), "fault_details": findings}))
            else:
                caught, details = ({CAUGHT_COLUMN: strength.caught}, strength.details()) if strength else ({}, {})
                if strength:
                    strengths.add(item.name, strength)
                report.write(item.to_line(**caught, faults=list(findings), fault_details=findings, **details))
                lacking[REFERENCE_KEY] += not reference_of(item.row)
                lacking[PUBLIC_LABEL] += not public_label_in(item.row.metadata)
                if clean and is_trainable(findings):
                    to_line = InputRow.to_line if PUBLIC_FAULTS.isdisjoint(findings) else without_public_label
                    clean[0].write(to_line(item, **caught))
            summary.add(_name_and_row(item)[0], findings)
            advance()
        # Rows that were not checked may be sound, so the clean file would lack them for no reason.
        drafts = [report] if summary.counts[RowFault.GRADER_ERROR] else [report, *clean]
        for draft in drafts:
            draft.finish()
        for draft in drafts:
            draft.publish()
    return summary, lacking


def _describe_coverage(checks: Checks, lacking: Counter[str], rows: int, evaluation: Sequence[str]) -> Iterator[str]:
    """Report what could not be checked, and how to check it."""
    if not checks.reward:
        yield "No tests were run, since a reward model has none. Give --reward the one for the labels."
    elif checks.reward.audit_note:
        yield checks.reward.audit_note
    elif lacking[REFERENCE_KEY]:
        yield f"{lacking[REFERENCE_KEY]:,} rows have no reference, so none of those can show as failing, flaky or slow."
    if checks.reward and checks.reward.kind == "tests" and lacking[PUBLIC_LABEL]:
        advice = " rl-train data public FILE adds them." if lacking[PUBLIC_LABEL] == rows else ""
        yield f"{lacking[PUBLIC_LABEL]:,} rows have no public tests, which only repair episodes need.{advice}"
    if checks.limit and not checks.limit.tokenizer_file:
        yield (
            f"Prompts were held to {checks.limit.tokens:,} tokens at {CHARACTERS_PER_TOKEN} characters each. "
            "Give a --model that has a tokenizer.json to count them."
        )
    yield f"Overlap was looked for in {', '.join(evaluation)}." if evaluation else "Give --eval to look for overlap."


def _describe_clean_file(clean: Path | None, summary: Summary) -> str:
    if not clean and PUBLIC_FAULTS & summary.counts.keys():
        return "Add --clean FILE to write the sound ones, without the faulty public labels."
    if not clean:
        return "Add --clean FILE to write the sound ones." if 0 < summary.sound < summary.rows else ""
    if summary.counts[RowFault.GRADER_ERROR]:
        return f"{clean} was not written, since the grader failed."
    removed = ", without the faulty public labels" if PUBLIC_FAULTS & summary.counts.keys() else ""
    return f"The {summary.sound:,} sound ones are in {clean}{removed}."
