"""What every engine does with a step's graded answers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, Protocol

from rl_train_slime.data.rows import Messages
from rl_train_slime.evaluation.copies import problem_digest
from rl_train_slime.evaluation.saved_answers import Sampled
from rl_train_slime.evaluation.statistics import Evaluation, evaluate, is_judged, step_metrics, with_truthfulness
from rl_train_slime.recipes import Recipe
from rl_train_slime.rewards import Verdict


class Problem(Protocol):
    """A row, or one of slime's samples."""

    @property
    def prompt(self) -> str | Messages: ...
    @property
    def label(self) -> str: ...
    @property
    def metadata(self) -> Mapping[str, Any]: ...


def held_out_result(recipe: Recipe, step: int, verdicts: Sequence[Verdict], problems: Iterable[Problem]) -> Evaluation:
    """An evaluation's figures, from each verdict and its problem. A problem's copies count as one, like a family."""
    clusters = [str(each.metadata.get("family") or problem_digest(each.prompt, each.label)) for each in problems]
    result = evaluate(step, verdicts, clusters)
    return with_truthfulness(result, verdicts, clusters) if is_judged(recipe.eval_reward) else result


def has_signal(group: Iterable[Verdict]) -> bool:
    """Length does not count here, or dynamic sampling would keep groups that only the penalty tells apart."""
    return len({verdict.reward for verdict in group} - {None}) > 1


def length_penalty(recipe: Recipe, tokens: int) -> float:
    """Nothing until the last `overlong_share` of the token limit, then rising evenly to the whole penalty."""
    ramp = recipe.train.overlong_share * recipe.rollout.max_tokens
    return recipe.train.overlong_penalty * min(1.0, max(0.0, 1 + (tokens - recipe.rollout.max_tokens) / ramp))


def training_reward(recipe: Recipe, sampled: Sampled) -> float | None:
    reward = sampled.verdict.reward
    return None if reward is None else reward - length_penalty(recipe, sampled.tokens)


def rollout_metrics(recipe: Recipe, kept: Sequence[Sampled], dropped: Sequence[Sampled]) -> dict[str, float | None]:
    """Dropped answers count too. Without them the reward would stay level however much the policy learnt."""
    drawn = [*kept, *dropped]
    groups = [each.group for each in drawn]
    metrics = step_metrics([each.verdict for each in drawn], groups)
    metrics["response_tokens"] = fmean(each.tokens for each in drawn)
    metrics["truncated"] = fmean(each.truncated for each in drawn)
    if recipe.train.overlong_penalty:
        penalised = [replace(each.verdict, reward=training_reward(recipe, each)) for each in drawn]
        metrics["no_signal"] = step_metrics(penalised, groups)["no_signal"]
        metrics["length_penalty"] = fmean(length_penalty(recipe, each.tokens) for each in drawn)
    if recipe.rollout.dynamic_sampling:
        metrics["dropped_groups"] = len({each.group for each in dropped})
    return metrics
