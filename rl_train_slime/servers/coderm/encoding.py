"""Turns a question and an answer into the reward model's tokens."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_train_slime.errors import UserError

Tokens = NDArray[np.int64]

_QUESTION, _ANSWER = "RLTRAINQUESTION", "RLTRAINANSWER"
_SURROGATE = re.compile("[\ud800-\udfff]")
_LEAST_ROOM = 4


@dataclass(frozen=True)
class Encoded:
    tokens: Tokens
    cut: int
    """Tokens that were left out, because the input was too long."""


class Encoder:
    """For one thread, since a tokenizer changes its own settings from call to call."""

    def __init__(self, tokenizer: Any, max_tokens: int) -> None:
        self._tokenizer, self._max_tokens = tokenizer, max_tokens
        self._special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        frame = re.split(f"{_QUESTION}|{_ANSWER}", self._conversation(_QUESTION, _ANSWER))
        if len(frame) != 3:
            raise UserError("The reward model's chat template does not show the question and the answer once each.")
        self._frame = [self._tokens(part) for part in frame]
        self._room = max_tokens - sum(map(len, self._frame))
        if self._room < _LEAST_ROOM:
            raise UserError(f"The chat template alone fills {max_tokens} tokens. Raise REWARD_MODEL_MAX_TOKENS.")

    def encode(self, question: str, answer: str) -> Encoded:
        question, answer = (_SURROGATE.sub("\ufffd", text) for text in (question, answer))
        if not any(token in question or token in answer for token in self._special):
            whole = self._tokens(self._conversation(question, answer))
            if len(whole) <= self._max_tokens:
                return Encoded(np.array(whole, np.int64), 0)
        return self._in_pieces(question, answer)

    def _in_pieces(self, question: str, answer: str) -> Encoded:
        """Special tokens in the texts stay text, or an answer could end its turn and pose an easier question."""
        asked, answered = (self._tokens(text, split_special_tokens=True) for text in (question, answer))
        length = len(asked) + len(answered)
        # The shorter one stays whole if it fits into half of the room.
        asked = _without_middle(asked, max(self._room // 2, self._room - len(answered)))
        answered = _without_middle(answered, self._room - len(asked))
        opening, between, closing = self._frame
        tokens = np.array([*opening, *asked, *between, *answered, *closing], np.int64)
        return Encoded(tokens, length - len(asked) - len(answered))

    def _conversation(self, question: str, answer: str) -> str:
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False))

    def _tokens(self, text: str, split_special_tokens: bool = False) -> list[int]:
        options = {"add_special_tokens": False, "split_special_tokens": split_special_tokens, "verbose": False}
        return list(self._tokenizer(text, **options)["input_ids"])


def _without_middle(tokens: list[int], length: int) -> list[int]:
    if len(tokens) <= length:
        return tokens
    return tokens[: length // 2] + tokens[length // 2 - length :]
