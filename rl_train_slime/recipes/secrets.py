"""Secrets travel in the environment only: never in a recipe, a plan, a command line or a log."""

import re
from collections.abc import Mapping

_SECRET_NAME = re.compile(
    r"(^|[._-])((api|access|secret|private|wandb)[_-]?keys?|password|passwd|secret)($|[._-])"
    r"|(?-i:(^|[._])TOKEN$)",
    re.IGNORECASE,
)
# Masking anything shorter would blank out ordinary words and numbers in the log.
MIN_SECRET_LENGTH = 8


def looks_secret(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def secret_values(environment: Mapping[str, str]) -> list[str]:
    values = {value for name, value in environment.items() if looks_secret(name) and len(value) >= MIN_SECRET_LENGTH}
    return sorted(values, key=len, reverse=True)


def masked(text: str, environment: Mapping[str, str]) -> str:
    for value in secret_values(environment):
        text = text.replace(value, "[secret]")
    return text
