"""slime's filters: which groups a step trains on, and what becomes of long answers."""

from typing import Any

from rl_train_slime.engines.rollouts import has_signal, length_penalty
from rl_train_slime.engines.slime.context import this_recipe
from rl_train_slime.engines.slime.samples import is_truncated, penalise, verdict_of

_dropped: list[list[Any]] = []


def keep_group(args: Any, group: list[Any], **kwargs: Any) -> bool:
    """slime would redraw for ever. Once a step has dropped its retries' worth, it keeps whatever comes."""
    rollout, samples = this_recipe().rollout, _flat(group)
    if has_signal(map(verdict_of, samples)) or len(_dropped) >= rollout.max_retries * rollout.prompts:
        return True
    _dropped.append(samples)
    return False


def take_dropped() -> list[Any]:
    """The samples dropped since the last call, which ends a step."""
    samples = _flat(_dropped)
    _dropped.clear()
    return samples


def treat_long_answers(args: Any, groups: list[list[Any]]) -> None:
    recipe = this_recipe()
    for sample in _flat(groups):
        penalise(sample, length_penalty(recipe, sample.response_length))
        if recipe.train.mask_truncated and is_truncated(sample):
            sample.remove_sample = True


def _flat(nested: list[Any]) -> list[Any]:
    """A user's generate function may make several samples of one."""
    return [sample for each in nested for sample in (_flat(each) if isinstance(each, list) else [each])]
