"""The keywords that the TRL and verl functions share."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from rl_train_slime.errors import UserError, did_you_mean, refuse_if_any
from rl_train_slime.recipes.schema import Sandbox
from rl_train_slime.rewards import check_name

KEYWORDS = (
    "cpu_seconds",
    "memory_mb",
    "backend",
    "fuel",
    "workers",
    "max_fault_rate",
    "outage_seconds",
    "require_thinking",
)
_HEADING = "The reward's settings are not valid:"


class Settings(Sandbox):
    """All that makes one grader differ from another."""

    reward: str
    require_thinking: bool = False


def checked_settings(reward: str, keywords: Mapping[str, Any]) -> Settings:
    unknown = [name for name in keywords if name not in KEYWORDS]
    refuse_if_any(_HEADING, [f"Unknown setting '{name}'. {did_you_mean(name, KEYWORDS)}" for name in unknown])
    try:
        settings = Settings(reward=reward, **keywords)
    except ValidationError as error:
        problems = (f"\n  - {each['loc'][0]}: {each['msg']}, but got {each['input']!r}." for each in error.errors())
        raise UserError(_HEADING + "".join(problems)) from None
    check_name(reward)
    return settings
