"""slime's rollout function, with what its loops leave out around a start and a save."""

import copy
import functools
import pkgutil
import time
from typing import Any

from rl_train_slime.engines.slime import hooks
from rl_train_slime.engines.slime.checkpoints import evaluation_is_owed
from rl_train_slime.engines.slime.context import this_recipe, this_run

_sources_after: dict[int, Any] = {}


def generate_rollout(args: Any, rollout_id: int, data_source: Any, evaluation: bool = False) -> Any:
    from slime.rollout.sglang_rollout import generate_rollout as generate

    if evaluation:
        return generate(args, rollout_id, data_source, evaluation=True)
    if not _sources_after and _starts_unevaluated(args, rollout_id):
        started, previous = time.monotonic(), max(0, rollout_id - 1)
        hooks.progress.steps_done = rollout_id
        result = generate(args, previous, data_source, evaluation=True)
        _evaluation_logger()(previous, args, result.data, result.metrics)
        hooks.progress.borrowed_seconds = time.monotonic() - started
    output = generate(args, rollout_id, data_source)
    _remember_position(data_source, rollout_id)
    return output


def _starts_unevaluated(args: Any, step: int) -> bool:
    """The asynchronous loop has no evaluation before training, and a run may stop between a save and its own."""
    return evaluation_is_owed(this_recipe(), this_run(), step) and not (step == 0 and args.skip_eval_before_train)


def _evaluation_logger() -> Any:
    try:
        return pkgutil.resolve_name("slime.observability.rollout_metrics:log_eval_rollout_data")
    except ImportError:
        return pkgutil.resolve_name("slime.ray.rollout:_log_eval_rollout_data")  # v0.3.1


def _remember_position(data_source: Any, rollout_id: int) -> None:
    """The asynchronous loop saves after it has drawn the next step's prompts, which a resumed run would then skip."""
    _sources_after[rollout_id] = copy.copy(data_source)
    _sources_after.pop(rollout_id - 2, None)
    data_source.save = functools.partial(_save_position, type(data_source))


def _save_position(kind: Any, rollout_id: int) -> None:
    kind.save(_sources_after[rollout_id], rollout_id)
