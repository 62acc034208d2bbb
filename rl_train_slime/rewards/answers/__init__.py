"""The rewards that compare a final answer with the label, and run none of the model's code."""

from collections.abc import Callable

from rl_train_slime.rewards.answers.countdown import Countdown, Puzzle
from rl_train_slime.rewards.answers.exact import Exact, text_in_label
from rl_train_slime.rewards.answers.gsm8k import Gsm8k, number_in_label
from rl_train_slime.rewards.answers.maths.reward import Math, answer_in_label
from rl_train_slime.rewards.contract import Reward
from rl_train_slime.sandbox import Limits

ANSWER_REWARDS: dict[str, Callable[[Limits], Reward]] = {
    "countdown": Countdown,
    "gsm8k": Gsm8k,
    "math": Math,
    "exact": Exact,
}
LABEL_READERS: dict[str, Callable[[str], object]] = {
    "countdown": Puzzle.of_label,
    "gsm8k": number_in_label,
    "math": answer_in_label,
    "exact": text_in_label,
}
"""Each raises UnreadableLabel as its reward would."""
