"""The positional arguments of CodeRM-NT's launchers, as recipe keys."""

from collections.abc import Sequence

from rl_train_slime.errors import UserError, did_you_mean

USAGE = "rm|test [EPS_LOW EPS_HIGH NUM_DATA BATCH SAMPLES] [KEY=VALUE...]"
MODES = {"rm": ["reward=coderm"], "test": []}
POSITIONAL_KEYS = ("train.clip_low", "train.clip_high", "train.total_prompts", "rollout.prompts", "rollout.samples")


def as_overrides(arguments: Sequence[str]) -> list[str]:
    named = [argument for argument in arguments if "=" in argument or argument.startswith("--")]
    mode, *values = [argument for argument in arguments if argument not in named] or [""]
    if mode not in MODES:
        hint = f", not '{mode}'. {did_you_mean(mode, MODES)}" if mode else "."
        raise UserError(f"The first argument must be rm or test{hint}\nArguments: {USAGE}")
    if len(values) > len(POSITIONAL_KEYS):
        raise UserError(f"'{values[len(POSITIONAL_KEYS)]}' is one argument too many.\nArguments: {USAGE}")
    # An empty argument keeps the default, as it does in a shell script.
    return (
        MODES[mode] + [f"{key}={value}" for key, value in zip(POSITIONAL_KEYS, values, strict=False) if value] + named
    )
