"""Why a run's last steps had nothing to learn from."""

from collections.abc import Sequence

from rl_train_slime.report.reward_kinds import RewardKind
from rl_train_slime.report.run import Run
from rl_train_slime.rewards import Status

MOSTLY_NO_SIGNAL = 0.9
MAIN_CAUSE = 0.8
"""The share of answers from which one status explains it."""
_CAUSES = {
    Status.PASSED: ("passed", "The problems are too easy for this model. Train on harder ones."),
    Status.FAILED: ("failed", "Check the labels with `rl-train data audit`, or start with easier problems."),
    Status.NO_ANSWER: ("had nothing to grade", "Check that the prompts ask for the form that the reward reads."),
    Status.TIMEOUT: ("timed out", "Check sandbox.cpu_seconds against the tests with `rl-train data audit`."),
    Status.MEMORY: ("ran out of memory", "Check sandbox.memory_mb against the tests with `rl-train data audit`."),
    Status.ERROR: ("got no verdict from the grader", "train.log has the cause."),
}


def no_signal_warning(run: Run) -> str | None:
    steps = run.last_steps("no_signal")
    if (share := run.mean("no_signal", steps)) < MOSTLY_NO_SIGNAL:
        return None
    when = f"steps {steps[0]:,} to {steps[-1]:,}" if len(steps) > 1 else f"step {steps[0]:,}"
    return (
        f"Warning: in {when}, {share:.0%} of groups had no signal, so the model had little to learn from. "
        f"{_cause(run, steps)}"
    )


def _cause(run: Run, steps: Sequence[int]) -> str:
    shares = {status: run.mean(f"status/{status}", steps) for status in Status}
    if not any(shares.values()):
        return "The run recorded no statuses that would say why."
    kind, causes = run.reward_kinds["train"], dict(_CAUSES)
    if kind is RewardKind.SCORE:
        shares[Status.PASSED] += shares.pop(Status.FAILED)
        causes[Status.PASSED] = ("were scored", "The reward gives a prompt's answers one score. Check what it returns.")
    if kind is RewardKind.TRUTHFULNESS:
        causes[Status.NO_ANSWER] = ("abstained or had no box", "Read the answers, and check the prompts.")
    if (truncated := run.mean("truncated", steps)) >= MAIN_CAUSE * shares[Status.NO_ANSWER] > 0:
        remedy = f"{truncated:.0%} reached the token limit. Raise rollout.max_tokens."
        causes[Status.NO_ANSWER] = (causes[Status.NO_ANSWER][0], remedy)
    ranked = sorted(shares, key=lambda status: -shares[status])
    counts = [f"{shares[status]:.0%} {causes[status][0]}" for status in ranked if shares[status] >= 0.005]
    remedy = causes[ranked[0]][1]
    if kind is not RewardKind.SCORE and 1 - MAIN_CAUSE < shares[Status.PASSED] < MAIN_CAUSE:
        remedy = "Most problems are solved always or never. Raise rollout.temperature or rollout.samples."
    return f"Of the answers, {', '.join(counts)}. {remedy}"
