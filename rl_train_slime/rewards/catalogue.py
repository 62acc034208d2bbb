"""The rewards by name."""

import contextlib
import os
from collections.abc import Callable, Mapping

from rl_train_slime.errors import UserError, did_you_mean
from rl_train_slime.rewards.contract import Reward
from rl_train_slime.rewards.mix import parts_of
from rl_train_slime.rewards.own_function import OwnFunction
from rl_train_slime.rewards.unit_tests import KodCode, OpenCodeInstruct, Stdio
from rl_train_slime.sandbox import Limits

TEST_REWARDS: dict[str, Callable[[Limits], Reward]] = {
    "kodcode": KodCode,
    "oci": OpenCodeInstruct,
    "stdio": Stdio,
}
_NAMES = (*TEST_REWARDS, "coderm")


def check_name(name: str) -> None:
    """Raise UserError unless `name` is a reward, or has the form `module:function`. Imports nothing."""
    for part in parts_of(name):
        _check_part(part)


def _check_part(name: str) -> None:
    module, _, function = name.partition(":")
    if name not in _NAMES and not all(part.isidentifier() for part in (*module.split("."), function)):
        raise UserError(
            f"There is no reward '{name}'. {did_you_mean(name, _NAMES)} "
            f"The choices are {', '.join(_NAMES)}, or your own as module:function."
        )


def check_ready(name: str, limits: Limits, environment: Mapping[str, str] = os.environ) -> None:
    """Raise UserError if this reward cannot work here."""
    with contextlib.closing(make_reward(name, limits)) as reward:
        reward.check_ready()


def make_reward(name: str, limits: Limits) -> Reward:
    check_name(name)
    if name in TEST_REWARDS:
        return TEST_REWARDS[name](limits)
    if name == "coderm":
        from rl_train_slime.rewards.coderm import CodeRM  # httpx is slow to import.

        return CodeRM()
    return OwnFunction(name)
