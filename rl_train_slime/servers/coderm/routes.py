"""CodeRM-NT's route for a reward model."""

from pydantic import BaseModel, Field

from rl_train_slime.rewards.remote.routes import Predict
from rl_train_slime.servers.coderm.service import start
from rl_train_slime.servers.server import Server
from rl_train_slime.servers.settings import ModelSettings

server = Server("coderm", ModelSettings, start, body_limit=Predict.most_bytes)


class Pair(BaseModel):
    question: str = Field(description="The problem, plain or in a chat template.")
    response: str = Field(description="The answer. Thinking and stop tokens are left out.")


class Prediction(BaseModel):
    rewards: float
    truncated_tokens: int | None = Field(None, description="Present only if the input was too long, and was cut.")


@server.route("/predict")
async def predict(pair: Pair) -> Prediction:
    """The model's score, clipped to [-4, 4]."""
    score, cut = await server.service.score(pair.question, pair.response)
    return Prediction(rewards=score, truncated_tokens=cut or None)
