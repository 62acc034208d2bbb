"""A reward in the form that TRL's `reward_funcs` takes."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from rl_train_slime.errors import UserError
from rl_train_slime.rewards import Status, Verdict
from rl_train_slime.rewards.mix import is_mix, parts_of
from rl_train_slime.scoring.answers import make_answer, needs_label
from rl_train_slime.trainers.settings import Settings, checked_settings
from rl_train_slime.trainers.shared import grade


def trl_reward(
    reward: str, *, label_column: str = "label", tokenizer: Any = None, **settings: Any
) -> Callable[..., list[float | None]]:
    """A function for `GRPOTrainer(reward_funcs=...)`. It gives None where the grader failed, or the label is None.

    With `tokenizer`, it decodes the completions itself, since TRL's text can lack `</think>`. The settings are
    `cpu_seconds`, `memory_mb`, `backend`, `fuel`, `workers`, `max_fault_rate`, `outage_seconds` and
    `require_thinking`.
    """
    return _RewardFunction(checked_settings(reward, settings), label_column, tokenizer)


class _RewardFunction:
    """A class because a closure cannot be pickled."""

    def __init__(self, settings: Settings, label_column: str, tokenizer: Any) -> None:
        self._parts = list(parts_of(settings.reward)) if is_mix(settings.reward) else []
        # TRL names its metrics after this.
        self.__name__ = "".join(settings.reward.split()) if self._parts else settings.reward.rpartition(":")[2]
        self._settings, self._label_column, self._tokenizer = settings, label_column, tokenizer

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[float | None]:
        if self._tokenizer is not None:
            completions = [
                self._tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)
                for tokens in columns["completion_ids"]
            ]
        labels = self._labels(columns) if needs_label(self._settings.reward) else [""] * len(completions)
        # In a data set of several tasks, TRL's custom is None for the rows of another task.
        answers = {
            index: make_answer(prompt, completion, label)
            for index, (prompt, completion, label) in enumerate(zip(prompts, completions, labels, strict=True))
            if label is not None
        }
        verdicts = dict(zip(answers, grade(self._settings, list(answers.values())), strict=True))
        if verdicts and (log_metric := columns.get("log_metric")):
            self._log(list(verdicts.values()), log_metric)
        return [verdicts[index].reward if index in verdicts else None for index in range(len(completions))]

    def _log(self, verdicts: Sequence[Verdict], log_metric: Callable[[str, float], None]) -> None:
        for status in Status:
            log_metric(f"rewards/{self.__name__}/{status}", fmean(verdict.status == status for verdict in verdicts))
        for part in self._parts:
            if values := [verdict.parts[part] for verdict in verdicts if verdict.parts]:
                log_metric(f"rewards/{self.__name__}/parts/{part}", fmean(values))

    def _labels(self, columns: dict[str, Any]) -> list[Any]:
        if self._label_column not in columns:
            present = [name for name, value in columns.items() if isinstance(value, list) and name != "completion_ids"]
            raise UserError(
                f"The data set has no column '{self._label_column}'. Name the one that holds the tests with "
                f"trl_reward(label_column=...). Besides the prompt it has {', '.join(map(repr, present)) or 'none'}."
            )
        return list(columns[self._label_column])
