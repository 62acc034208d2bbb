"""The ways in which one request to one server can fail. Each message names the server, and never the token."""

from rl_train_slime.rewards.contract import GraderFault


class Silence(GraderFault):
    """There was no reply, or only word that the server is down."""


class Hang(Silence):
    """A silence that took a whole timeout to find out."""


class Busy(GraderFault):
    def __init__(self, message: str, retry_seconds: float) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class Refusal(GraderFault):
    """There was a reply, but no verdict in it."""

    def __init__(self, message: str, *, blames_request: bool = False) -> None:
        super().__init__(message)
        self.blames_request = blames_request
