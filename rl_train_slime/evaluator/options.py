"""What `rl-train eval` was asked for, and the mistakes that show without reading a file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rl_train_slime.errors import UserError, refuse_if_any
from rl_train_slime.evaluator.benchmarks.contract import Benchmark
from rl_train_slime.evaluator.generation.contract import Sampling
from rl_train_slime.evaluator.problems import Selection
from rl_train_slime.rewards import check_name
from rl_train_slime.rewards.catalogue import MODEL_REWARD
from rl_train_slime.rewards.mix import is_mix

_TEMPERATURE, _TOP_P = 0.8, 0.95
_MAX_TOKENS, _MAX_TOKENS_THINKING = 2048, 16384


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

    def sampling(self, thinking: bool) -> Sampling:
        default_temperature = _TEMPERATURE if self.answers_each > 1 else 0.0
        temperature = default_temperature if self.temperature is None else self.temperature
        max_tokens = self.max_tokens or (_MAX_TOKENS_THINKING if thinking else _MAX_TOKENS)
        return Sampling(temperature, self.top_p or (_TOP_P if temperature else 1.0), max_tokens)

    def check(self, benchmark: Benchmark) -> None:
        if sum(map(bool, (self.model, self.url, self.samples))) != 1:
            hint = " To name a server's model, use --served-model." if self.model and self.url else ""
            raise UserError(f"Give exactly one of --model, --url and --samples.{hint}")
        if self.reward:
            check_name(self.reward)
        since, until, most = self.selection.since, self.selection.until, max(self.ks, default=1)
        generating = (self.answers, self.temperature, self.top_p, self.max_tokens, self.seed, self.concurrency)
        mistakes = {
            "--samples has its answers already, so leave out -n, --temperature, --top-p, --max-tokens, --seed and "
            "--concurrency.": self.samples and any(each is not None for each in generating),
            "--served-model needs --url.": self.served_model and not self.url,
            "--temperature must be 0 or more.": not 0 <= (self.temperature or 0) < math.inf,
            "--top-p must be above 0, and at most 1.": self.top_p is not None and not 0 < self.top_p <= 1,
            "At --temperature 0 all answers to a problem are the same. Raise it, or leave -n out.": (
                self.temperature == 0 and self.answers_each > 1
            ),
            f"pass@{most} needs at least {most} answers to each problem. Raise -n.": (
                not self.samples and most > self.answers_each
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
