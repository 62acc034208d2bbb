"""The rewards that compare a final answer with the label, and run none of the model's code."""

from collections.abc import Callable

from rl_train_slime.rewards.answers.countdown import Countdown
from rl_train_slime.rewards.answers.exact import Exact
from rl_train_slime.rewards.answers.gsm8k import Gsm8k
from rl_train_slime.rewards.contract import Reward
from rl_train_slime.sandbox import Limits

ANSWER_REWARDS: dict[str, Callable[[Limits], Reward]] = {
    "countdown": Countdown,
    "gsm8k": Gsm8k,
    "exact": Exact,
}
