"""Whether a prompt leaves the model room to answer."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rl_train_slime.curation.audit.faults import Fault, Findings
from rl_train_slime.data.rows import Row, text_of
from rl_train_slime.errors import UserError
from rl_train_slime.models.source import ModelSource

CHARACTERS_A_TOKEN = 4
TEMPLATE_TOKENS = 64
"""Chat templates add role markers, and some a system message."""


@dataclass(frozen=True)
class PromptLimit:
    tokens: int
    tokenizer_file: Path | None = None
    """Without one, tokens are estimated."""
    template_tokens: int = TEMPLATE_TOKENS

    def findings(self, row: Row) -> Findings:
        text = text_of(row.prompt)
        # No token is shorter than a byte, so most prompts need no tokenizer.
        if len(text.encode()) + self.template_tokens <= self.tokens:
            return {}
        count = self.template_tokens + self._count(text)
        about = "" if self.tokenizer_file else "about "
        return {Fault.TOO_LONG: f"{about}{count:,} tokens, over {self.tokens:,}"} if count > self.tokens else {}

    def _count(self, text: str) -> int:
        return _counter(self.tokenizer_file)(text) if self.tokenizer_file else math.ceil(len(text) / CHARACTERS_A_TOKEN)


def tokenizer_file_of(model: ModelSource) -> Path | None:
    return file if model.folder and (file := model.folder / "tokenizer.json").is_file() else None


def context_of(model: ModelSource) -> int | None:
    context = model.config.get("max_position_embeddings")
    return context if isinstance(context, int) and context > 0 else None


@functools.cache
def _counter(file: Path) -> Callable[[str], int]:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # It raises nothing more particular.
        raise UserError(f"{file} is no tokenizer: {error}. Download it again.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False))
