"""Did the run get better, and how? In plain words, for the top of the page and for the terminal."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from statistics import fmean

from rl_train_slime.evaluation.gaming import (
    mean_change,
    pass_rate_change,
    reward_warning,
    steps_averaged,
)
from rl_train_slime.evaluation.statistics import Evaluation, gain_from_finishing
from rl_train_slime.evaluation.wording import form_and_content
from rl_train_slime.recipes.schema import REHEARSAL_SUFFIX
from rl_train_slime.report.no_signal import no_signal_warning
from rl_train_slime.report.reward_kinds import RewardKind
from rl_train_slime.report.run import Run
from rl_train_slime.report.text import counted, short_name

PASS_RATE, TRUTHFULNESS, ACCURACY, ABOVE_ZERO = "pass rate", "truthfulness", "accuracy", "share of scores above 0"
MEASURES = {RewardKind.CORRECTNESS: PASS_RATE, RewardKind.TRUTHFULNESS: ACCURACY, RewardKind.SCORE: ABOVE_ZERO}
_NO_TRUTHFULNESS = "Accuracy may fall as a model learns to abstain, and too few evaluations stored truthfulness"
MOSTLY_TRUNCATED = 0.5
TRENDS = (("reward", "training reward", 3, ""), ("response_tokens", "response length", 1, " tokens"))
EVALUATION_SETTINGS = (
    *("eval.top_p", "rollout.temperature", "rollout.max_tokens", "data.system_prompt", "model.judge"),
    *("slime.eval-temperature", "slime.eval-max-response-len"),
)


@dataclass(frozen=True)
class Findings:
    run: Run
    state: str
    figure: str
    verdict: str
    headline: str
    details: list[str]
    warnings: list[str]
    notes: list[str]


def findings_of(run: Run) -> Findings:
    verdict, headline = _outcome(run)
    details = [*_held_out_details(run), *_training_details(run)]
    _, results = _measure(run)
    figure = f"{results[0].pass_rate:z.1%} → {results[-1].pass_rate:z.1%}" if len(results) > 1 else ""
    notes = [*run.notes, *_caveats(run)]
    return Findings(run, _state(run), figure, verdict, headline, details, list(_warnings(run)), notes)


def _state(run: Run) -> str:
    last = max(run.steps, default=0)
    if run.finished:
        return f"Finished after {counted(last, 'step')}"
    progress = f"step {last:,}" + (f" of {run.planned_steps:,}" if run.planned_steps else "")
    if run.stop_reason:
        return f"Stopped at {progress}"
    if not run.steps:
        return "No step has finished yet"
    written = datetime.fromtimestamp(run.folder.metrics_file.stat().st_mtime, UTC)
    return f"Still going, or killed: {progress}, written {written:%Y-%m-%d %H:%M} UTC"


def _measure(run: Run) -> tuple[str, list[Evaluation]]:
    """Return the name of the held-out figure that the run is judged by, and the evaluations with it as their rate."""
    # A run that an earlier release began has it only in its later evaluations, and one alone shows no change.
    if len(run.truthfulness) >= (1 if len(run.evaluations) < 2 else 2):
        return TRUTHFULNESS, run.truthfulness
    return MEASURES[run.reward_kinds["eval"]], run.evaluations


def _outcome(run: Run) -> tuple[str, str]:
    name, results = _measure(run)
    if not results:
        remedy = "" if run.settings.get("data.eval") else " Train with data.eval."
        return "Not measured", f"There is no held-out evaluation, and the reward alone cannot show a gain.{remedy}"
    first, last = results[0], results[-1]
    if first is last:
        interval = "" if None in (last.low, last.high) else f" (95% interval {last.low:.1%} to {last.high:.1%})"
        return "Not measured", f"The only held-out {name} is {last.pass_rate:z.1%}{interval}, at step {last.step:,}."
    went = (
        f"The held-out {name} went from {first.pass_rate:z.1%} at step {first.step:,} to {last.pass_rate:z.1%} at "
        f"step {last.step:,}"
    )
    if name == ACCURACY:
        return "Cannot tell", f"{went}. {_NO_TRUTHFULNESS}."
    if not (change := pass_rate_change(first, last)):
        return "Cannot tell", f"{went}. The run stored no intervals, so this could be noise."
    verdict = "Better" if change.low > 0 else "Worse" if change.high < 0 else "No clear change"
    if name == ABOVE_ZERO and change.low <= 0 <= change.high:
        return "Cannot tell", f"{went}: {change.in_points()}. The scores can change while that share does not."
    return verdict, f"{went}: {change.in_points()}."


def _held_out_details(run: Run) -> Iterator[str]:
    name, results = _measure(run)
    if len(results) < 2:
        return
    first, last = run.evaluations[0], run.evaluations[-1]
    if name == TRUTHFULNESS:
        yield (
            f"The pass rate, or accuracy, went from {first.pass_rate:.1%} at step {first.step:,} to "
            f"{last.pass_rate:.1%} at step {last.step:,}."
        )
    if name == PASS_RATE and (from_finishing := gain_from_finishing(first, last)):
        form, content = form_and_content(run.eval_reward_name)
        from_code = (last.pass_rate or 0) - (first.pass_rate or 0) - from_finishing
        yield (
            f"Finishing the {form} ({first.answered:.0%} of answers, then {last.answered:.0%}) explains "
            f"{100 * from_finishing:+z.1f} points, and the {content} inside it {100 * from_code:+z.1f}."
        )
    best, final = max(reversed(results), key=lambda result: result.pass_rate or 0), results[-1]
    if best is not results[0] and best is not final:
        sentence = f"The highest {name} was {best.pass_rate:z.1%}, at step {best.step:,}"
        if best.low is not None and final.high is not None:
            sentence += f", which is {'clearly above' if best.low > final.high else 'within noise of'} the last"
        yield f"{sentence}."
    if first.model_reward is not None and last.model_reward is not None:
        yield f"The reward model's held-out score went from {first.model_reward:z.3f} to {last.model_reward:z.3f}."


def _training_details(run: Run) -> Iterator[str]:
    for key, name, fewest_digits, unit in TRENDS:
        values = list(run.known(key).values())
        # A user's reward may be on a scale at which every figure would round to 0.
        digits = max(fewest_digits, 1 - math.floor(math.log10(max(map(abs, values), default=0) or 1)))
        if change := mean_change(values):
            count = steps_averaged(len(values))
            moved = "rose" if change.low > 0 else "fell" if change.high < 0 else "showed no clear change,"
            size, low, high = (f"{each:+z,.{digits}f}" for each in (change.size, change.low, change.high))
            yield (
                f"The {name} {moved} from {change.before:z,.{digits}f}{unit} in the first "
                f"{count} steps to {change.after:z,.{digits}f} in the last {count}: "
                f"{size} (95% interval {low} to {high})."
            )
        elif values:
            yield f"The mean {name} is {fmean(values):z,.{digits}f}{unit}, over too few steps to show a trend."


def _warnings(run: Run) -> Iterator[str]:
    name, _ = _measure(run)
    # The other measures can fall or stay level in a run that learns what its reward asks for.
    if name in (PASS_RATE, TRUTHFULNESS) and (warning := reward_warning(run.evaluations, run.known("reward"))):
        yield warning
    if run.stop_reason:
        yield f"Warning: the run was stopped. {run.stop_reason}"
    if faults := round(sum(run.known("faults").values())):
        yield f"Warning: the grader failed on {counted(faults, 'answer')}, which training left out."
    if diverged := [
        step for key in ("loss", "grad_norm") for step, value in run.metrics.get(key, {}).items() if value is None
    ]:
        steps = counted(len(set(diverged)), "step")
        yield f"Warning: the loss or gradient was not finite at {steps}, first at step {min(diverged):,}."
    if warning := no_signal_warning(run):
        yield warning


def _caveats(run: Run) -> Iterator[str]:
    if str(run.settings.get("name")).endswith(REHEARSAL_SUFFIX):
        yield "This is a rehearsal. Its figures say nothing of the real run."
    if (share := run.mean("truncated", run.last_steps("truncated"))) >= MOSTLY_TRUNCATED:
        yield f"In the last steps {share:.0%} of answers reached the token limit, rollout.max_tokens."
    if missing := len(run.steps) - len(run.known("reward")):
        yield f"There is no reward for {counted(missing, 'step')}."
    if not run.evaluations:
        return
    if errors := sum(result.errors for result in run.evaluations):
        yield f"The held-out figures leave out {counted(errors, 'answer')} that the grader failed on."
    if (later := max(run.steps, default=0) - run.evaluations[-1].step) > 0:
        yield f"Training went on for {counted(later, 'step')} after the last evaluation."


def comparisons(runs: Sequence[Run]) -> list[str]:
    """Each run's last evaluation against that of the first run that has one."""
    evaluated = [run for run in runs if run.evaluations and run.evaluations[-1].step > 0]
    return [_compared(evaluated[0], run) for run in evaluated[1:]]


def _compared(base: Run, other: Run) -> str:
    if _held_out_rows_differ(base, other):
        return f"{other.label} and {base.label} have different held-out problems, so their results do not compare."
    (name, (*_, ours)), (base_name, (*_, theirs)) = _measure(other), _measure(base)
    if name != base_name:
        return f"{other.label} is measured by its {name} and {base.label} by its {base_name}, which do not compare."
    if name == ABOVE_ZERO and base.eval_reward_name != other.eval_reward_name:
        return f"{other.label} and {base.label} are scored by different rewards, which do not compare."
    sentence = f"{other.label} reached {ours.pass_rate:z.1%} and {base.label} {theirs.pass_rate:z.1%}"
    if name != PASS_RATE:
        sentence += f" in {name}"
    if ours.step != theirs.step:
        sentence += f", at steps {ours.step:,} and {theirs.step:,}"
    if name == ACCURACY:
        sentence += f". {_NO_TRUTHFULNESS}"
    elif change := pass_rate_change(theirs, ours):
        leader = other.label if change.low > 0 else base.label if change.high < 0 else None
        sentence += f": {change.in_points()}. " + (f"{leader} is ahead" if leader else "Neither is clearly ahead")
    unlike = [key for key in EVALUATION_SETTINGS if base.settings.get(key) != other.settings.get(key)]
    unlike += ["eval.reward"] * (base.eval_reward_name != other.eval_reward_name)
    if unlike and base.settings and other.settings:
        sentence += f". They were evaluated with different {short_name(', '.join(unlike), 120)}"
    return f"{sentence}."


def _held_out_rows_differ(base: Run, other: Run) -> bool:
    if base.held_out_digest and other.held_out_digest:
        return base.held_out_digest != other.held_out_digest
    return len({str(run.settings["data.eval"]) for run in (base, other) if run.settings.get("data.eval")}) > 1
