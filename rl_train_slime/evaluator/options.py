"""What `rl-train eval` was asked for, and the mistakes that show without reading a file."""

import contextlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_train_slime.checkpoints.run_settings import SYSTEM_PROMPT, TEMPLATE_OPTIONS, THINKING
from rl_train_slime.errors import UserError, refuse_if_any
from rl_train_slime.evaluator.benchmarks.contract import Benchmark
from rl_train_slime.evaluator.generation.contract import Sampling
from rl_train_slime.evaluator.problems import Selection
from rl_train_slime.recipes.keys import parse_override
from rl_train_slime.rewards import check_name
from rl_train_slime.rewards.catalogue import MODEL_REWARD
from rl_train_slime.rewards.mix import is_mix

PROMPTING_KEYS = (SYSTEM_PROMPT, TEMPLATE_OPTIONS)
"""The recipe keys that `eval` takes beside those of grading."""
_TEMPERATURE, _TOP_P = 0.8, 0.95
MAX_TOKENS, _MAX_TOKENS_THINKING = 2048, 16384


@dataclass(frozen=True)
class Options:
    benchmark: str
    out: Path
    file: str | None = None
    model: str | None = None
    url: str | None = None
    samples: Path | None = None
    served_model: str | None = None
    answers: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    seed: int | None = None
    concurrency: int | None = None
    ks: Sequence[int] = ()
    selection: Selection = Selection()  # noqa: RUF009 - frozen, so safe to share
    reward: str | None = None
    overrides: Sequence[str] = ()

    @property
    def answers_each(self) -> int:
        return self.answers or 1

    @property
    def keys(self) -> dict[str, Any]:
        """The value of each KEY=VALUE."""
        return dict(parse_override(each) for each in self.overrides if _is_assignment(each))

    @property
    def grading_overrides(self) -> list[str]:
        return [
            each for each in self.overrides if not _is_assignment(each) or parse_override(each)[0] not in PROMPTING_KEYS
        ]

    @property
    def prompting(self) -> dict[str, Any]:
        """The settings among PROMPTING_KEYS that have a value."""
        return {key: value for key, value in self.keys.items() if key in PROMPTING_KEYS and value}

    @property
    def learns_from_replies(self) -> bool:
        """Whether the replies must show if the model thinks, since neither the user nor its template says."""
        return not self.model and THINKING not in self.keys

    def template_options(self) -> dict[str, Any]:
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            if isinstance(options := json.loads(self.prompting.get(TEMPLATE_OPTIONS, "{}")), dict):
                return options
        raise UserError(f"""{TEMPLATE_OPTIONS} must be a JSON object, such as {{"enable_thinking": false}}.""")

    def sampling(self, thinking: bool) -> Sampling:
        default_temperature = _TEMPERATURE if self.answers_each > 1 else 0.0
        temperature = default_temperature if self.temperature is None else self.temperature
        max_tokens = self.max_tokens or (_MAX_TOKENS_THINKING if thinking else MAX_TOKENS)
        return Sampling(temperature, self.top_p or (_TOP_P if temperature else 1.0), max_tokens)

    def check(self, benchmark: Benchmark) -> None:
        if sum(map(bool, (self.model, self.url, self.samples))) != 1:
            hint = " To name a server's model, use --served-model." if self.model and self.url else ""
            raise UserError(f"Give exactly one of --model, --url and --samples.{hint}")
        if self.reward:
            check_name(self.reward)
        since, until = self.selection.since, self.selection.until
        generating = (self.answers, self.temperature, self.top_p, self.max_tokens, self.seed, self.concurrency)
        mistakes = {
            "--samples has its answers already, so leave out -n, --temperature, --top-p, --max-tokens, --seed and "
            "--concurrency.": self.samples and any(each is not None for each in generating),
            f"--samples has its answers already, so leave out {' and '.join(self.prompting)}.": (
                self.samples and self.prompting
            ),
            "--served-model needs --url.": self.served_model and not self.url,
            "--temperature must be 0 or more.": not 0 <= (self.temperature or 0) < math.inf,
            "--top-p must be above 0, and at most 1.": self.top_p is not None and not 0 < self.top_p <= 1,
            "At --temperature 0 all answers to a problem are the same. Raise it, or leave -n out.": (
                self.temperature == 0 and self.answers_each > 1
            ),
            "Only livecodebench has dates. Leave --since and --until out.": (
                self.selection.has_window and not benchmark.is_dated
            ),
            "--since is after --until. Swap them.": since and until and since > until,
            f"{benchmark.name} has its own reward. Leave --reward out.": self.reward and benchmark.reward,
            "--reward must say whether an answer is right, which a mix or a reward model does not. Name its tests.": (
                self.reward and (self.reward == MODEL_REWARD or is_mix(self.reward))
            ),
        }
        refuse_if_any("The options are not valid:", [message for message, is_made in mistakes.items() if is_made])


def _is_assignment(override: str) -> bool:
    """Any other is left for `grading_recipe` to refuse."""
    return "=" in override and not override.startswith("-")
