"""Recent releases of Ray refuse to start, or to answer, without a token. Older ones ignore it."""

import os
from pathlib import Path

TOKEN_VARIABLE = "RAY_AUTH_TOKEN"


def users_token() -> str | None:
    """The token that Ray's own commands would use."""
    if token := os.environ.get(TOKEN_VARIABLE):
        return token.strip()
    try:
        return Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser().read_text().strip()
    except OSError:
        return None
