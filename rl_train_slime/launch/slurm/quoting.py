"""Users' text as words of a bash script."""

import os
import re
from collections.abc import Iterable


def quoted(text: str) -> str:
    """Always on one line, unlike shlex.quote: sbatch also reads the script, and knows nothing of quotes."""
    if re.fullmatch(r"[\w/.-]+", text, re.ASCII):
        return text
    if re.fullmatch(r"(?!~)[^'$`\\]*", text) and text.isascii() and text.isprintable():
        return f"'{text}'"
    return "$'" + "".join(map(_escaped, os.fsencode(text))) + "'"


def _escaped(byte: int) -> str:
    character = chr(byte)
    if character in "'\\":
        return "\\" + character
    return character if " " <= character <= "}" else f"\\x{byte:02x}"


def array(name: str, words: Iterable[str]) -> str:
    return "\n".join([f"{name}=(", *(f"  {quoted(word)}" for word in words), ")"])
