"""Did a short run that reached its end also train soundly?"""

from rl_train_slime.errors import UserError
from rl_train_slime.runs import RunDir

# slime's own tests allow this much. More means that Megatron and SGLang are not running the same model.
MAX_LOGPROB_GAP = 0.1
MUST_BE_FINITE = ("grad_norm", "logprob_gap", "critic_grad_norm", "value_loss")
NO_GRADIENT = (
    " No step had a gradient, so this does not show that the weights change. That happens when all of a prompt's"
    " answers earn the same reward, which can be chance: run it again, and check your reward if it recurs."
)


def check_soundness(run: RunDir) -> str:
    """Return the figures that show it, or raise."""
    rows = run.metrics()
    if all(row["reward"] is None for row in rows):
        raise UserError(f"The steps ran, but the grader failed on every answer. The causes are in {run.log_file}")
    if broken := [key for key in MUST_BE_FINITE if any(row.get(key, 0) is None for row in rows)]:
        raise UserError(f"The steps ran, but these were not finite: {', '.join(broken)}. See {run.log_file}")
    gap, gradient = (
        max((row[key] for row in rows if key in row), default=None) for key in ("logprob_gap", "grad_norm")
    )
    if gap is not None and gap > MAX_LOGPROB_GAP:
        raise UserError(
            f"The steps ran, but Megatron's and SGLang's log-probs differ by {gap:.3f}, over the limit of "
            f"{MAX_LOGPROB_GAP}. They are not running the same model. Check the flags that you pass to slime."
        )
    figures = ["No log-prob gap was reported." if gap is None else f"Largest train/rollout log-prob gap: {gap:.4f}."]
    if gradient is not None:
        figures.append(f"Largest gradient norm: {gradient:.3g}.{'' if gradient else NO_GRADIENT}")
    return " ".join(figures)
