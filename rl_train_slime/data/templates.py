r"""Recognises a prompt that has already been through a chat template, and finds its messages again.

A prompt holds a template if it starts as one does, or ends where the assistant is to go on. Markers anywhere else
are only mentioned, as in "Write a parser for <|im_start|>user\n...".
"""

import re
from dataclasses import dataclass

_HEADER_TOKENS = (
    r"<\|im_start\|>ROLE(?:\n|<\|im_sep\|>|\s*\Z)",  # ChatML, Phi-4
    r"<\|im_\w{4,9}\|>ROLE<\|im_middle\|>",  # Kimi
    r"<\|(?:start_header_id|header_start|start_of_role)\|>ROLE<\|\w{10,13}\|>",  # Llama 3 and 4, Granite
    r"<[|\uff5c]ROLE(?:_TOKEN)?[|\uff5c]>",  # GLM, DeepSeek, Phi-3, Zephyr, Tulu, Command R
    r"(?:<start_of_turn>|<\|turn>|<seed:bos>)ROLE\b",  # Gemma, Seed
    r"<\|start\|>ROLE(?:<\|message\|>|\s*\Z)",  # gpt-oss
    r"\[\|ROLE\|\]",  # EXAONE
)
_START_TOKEN = (
    r"<s>|<bos>|<BOS_TOKEN>|<\|(?:begin_of_text|startoftext|endoftext|START_OF_TURN_TOKEN)\|>|\[gMASK\]|<sop>"
    r"|<[|\uff5c]begin.of.sentence[|\uff5c]>"
)
_END_TOKEN = (
    r"</s>|<\|(?:im_end|eot_id|eot|EOT|end|endoftext|end_of_text|END_OF_TURN_TOKEN)\|>|<end_of_turn>|<turn\|>"
    r"|<seed:eos>|\[\|endofturn\|\]|\[/SYSTEM_PROMPT\]|<[|\uff5c]end.of.sentence[|\uff5c]>"
)
_ENDS_A_TURN = re.compile(_END_TOKEN)
_AROUND_A_TURN = re.compile(
    rf"\A(?:\s*+(?:{_START_TOKEN}|Cutting Knowledge Date: .*\nToday Date: .*))++"
    rf"|(?:(?:{_END_TOKEN}|{_START_TOKEN})\s*+){{1,4}}\Z"
)
# TinyZero's template has this sentence, and many of verl's files come from it.
_EMPTY_REPLY = re.compile(r"\s*+(?:Let me solve this step by step\.\s*+)?(?:<think>\s*+)?")
_INTRODUCES_AN_EXAMPLE = re.compile(r"(?:[\w,] |[\"'`(]|:\s*)\Z")
_NAMES_THE_ASSISTANT = re.compile(r"ssistant|SSISTANT|>model|CHATBOT|/INST|Response")
_END_CHARACTERS = 120


@dataclass(frozen=True)
class _Style:
    start: re.Pattern[str]
    header: re.Pattern[str]
    """Starts a turn. The group that matches is named for the role."""


def _style(start: str, **headers: str) -> _Style:
    return _Style(re.compile(rf"\s*+(?:{start})"), re.compile("|".join(f"(?P<{k}>{v})" for k, v in headers.items())))


def _tokens_for(role: str, *others: str) -> str:
    return "|".join([*others, *(token.replace("ROLE", f"(?i:{role})") for token in _HEADER_TOKENS)])


_SYSTEM = _tokens_for("system|developer", r"(?:\[INST\]\s*+)?<<SYS>>", r"\[SYSTEM_PROMPT\]")
_USER = _tokens_for("user", r"\[INST\]", r"<</SYS>>")
_WORDS_START = r"(?:(?<![^\n])|(?<=[.?!] ))"  # Or `class User:` would start a turn.
_STYLES = (
    _style(
        # In "[INST] and [/INST] are markers", a sentence goes on.
        rf"(?:{_START_TOKEN})(?! ?[,.]| [a-z])|(?:{_SYSTEM}|{_USER})(?! ?[,.]| [a-z])",
        system=_SYSTEM,
        user=_USER,
        assistant=_tokens_for("assistant|model|chatbot", r"\[/INST\]"),
    ),
    _style(  # Alpaca, DeepSeek Coder, Magicoder
        rf"(?:{_START_TOKEN})?(?:Below is an instruction that describes a task|### Instruction:)",
        user=r"(?<![^\n>])(?:### Instruction:|@@ Instruction\b)",
        assistant=r"(?<![^\n])(?:### Response:|@@ Response\b)",
    ),
    _style(  # DeepSeek-R1-Zero, TinyZero, Vicuna
        rf"(?:{_START_TOKEN})?(?:A conversation between User and Assistant\.|A chat between a curious)",
        system=r"\ASystem:",
        user=rf"(?:{_WORDS_START}|(?<=>))(?:### )?(?:User|USER|Human):",
        assistant=rf"{_WORDS_START}(?:### )?Assistant:| Assistant:(?=\s*+(?:<think>|\Z))|\bASSISTANT:",
    ),
)


def messages_in(text: str) -> list[dict[str, str]] | None:
    """The messages that a chat template made into this text, or None if none did. The last may be a prefill."""
    return next(filter(None, (_messages_in(text, style) for style in _STYLES)), None)


def without_template(messages: list[dict[str, str]]) -> list[dict[str, str]]:
    """The messages, with those that a template packed into a user's message in its place."""
    return [inner for each in messages for inner in (each["role"] == "user" and messages_in(each["content"])) or [each]]


def _messages_in(text: str, style: _Style) -> list[dict[str, str]] | None:
    has_start = style.start.match(text)
    if not (has_start or _NAMES_THE_ASSISTANT.search(text[-_END_CHARACTERS:])):  # Quick, for millions of rows.
        return None
    headers = list(style.header.finditer(text))
    roles = [str(header.lastgroup) for header in headers]
    if "user" not in roles:
        return None
    starts, ends = [0, *(each.end() for each in headers)], [*(each.start() for each in headers), len(text)]
    lead, *turns = (text[start:end] for start, end in zip(starts, ends, strict=True))
    if roles[-1] == "assistant" and _EMPTY_REPLY.fullmatch(turns[-1]):
        is_template = bool(has_start) or not _INTRODUCES_AN_EXAMPLE.search(lead[-_END_CHARACTERS:])
        del roles[-1], turns[-1]
    else:
        # Text after the last turn's end is a question about the turns.
        _, *after_end = _ENDS_A_TURN.split(turns[-1])
        is_template = bool(has_start) and (not after_end[-1].strip() if after_end else len(headers) > 1)
    if not is_template:
        return None
    contents = (_AROUND_A_TURN.sub("", turn).strip() for turn in (lead, *turns))
    return [{"role": role, "content": each} for role, each in zip(("system", *roles), contents, strict=True) if each]
