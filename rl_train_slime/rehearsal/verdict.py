"""Did a rehearsal that ran to its end also train soundly?"""

from rl_train_slime.errors import UserError
from rl_train_slime.runs import RunDir

# slime's own tests allow this much. More means that Megatron and SGLang are not running the same model.
MAX_LOGPROB_GAP = 0.1
MUST_BE_FINITE = ("grad_norm", "logprob_gap", "critic_grad_norm", "value_loss")
NO_GRADIENT = (
    " No step had a gradient, so this does not show that the weights change. That happens when all of a prompt's"
    " answers earn the same reward, which can be chance: rehearse again, and check your reward if it recurs."
)


def verdict(run: RunDir) -> str:
    if all(row["reward"] is None for row in run.metrics()):
        raise UserError(f"The rehearsal ran, but the grader failed on every answer. The causes are in {run.log_file}")
    rows = [row for row in run.metrics() if "logprob_gap" in row]
    if not rows:
        return "The rehearsal ran to its end. The trainer reported no log-prob gap to check."
    if broken := [key for key in MUST_BE_FINITE if any(row.get(key, 0) is None for row in rows)]:
        raise UserError(f"The rehearsal ran, but these were not finite: {', '.join(broken)}. See {run.log_file}")
    gap, gradient = (max(row[key] for row in rows) for key in ("logprob_gap", "grad_norm"))
    if gap > MAX_LOGPROB_GAP:
        raise UserError(
            f"The rehearsal ran, but Megatron's and SGLang's log-probs differ by {gap:.3f}, over the limit of "
            f"{MAX_LOGPROB_GAP}. They are not running the same model. Check the flags that you pass to slime."
        )
    return (
        f"The rehearsal passed. Largest train/rollout log-prob gap: {gap:.4f}. Largest gradient norm: {gradient:.3g}."
        + ("" if gradient else NO_GRADIENT)
    )
