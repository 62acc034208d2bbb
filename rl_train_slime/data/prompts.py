"""What preparing adds after a problem's statement, and how to find the statement again."""

import re

from rl_train_slime.data.interface import Interface, fenced

# Prepared files hold these, and the audit cuts prompts at them. Add to them, but never reword one.
EXAMPLE = "For example, it must pass this test:"
STARTER = "Start from this code, and keep its names:"
DECLARATIONS = "The tests call the following, so use exactly these names:"
NAMES = "The tests use these names, so define each of them:"
STDIO = "Read the input from stdin, and print the output to stdout."
ANSWER = "Give the whole solution in one fenced block of Python."
_ADDITION = re.compile(
    "|".join(re.escape(f"\n\n{each}") for each in (EXAMPLE, STARTER, DECLARATIONS, NAMES, STDIO, ANSWER))
)
_SHOWN = re.compile(r"\b(?:(?:def|class) (?=(\w+))|(\w+)\()")


def statement_of(prompt: str) -> str:
    return _ADDITION.split(prompt, maxsplit=1)[0]


def naming(prompt: str, interface: Interface) -> list[str]:
    """The paragraphs that the prompt still needs. A bare mention will not do: it shows no arguments."""
    missing = set(interface.names) - {defined or called for defined, called in _SHOWN.findall(prompt)}
    paragraphs = []
    if missing - set(interface.undeclared):
        paragraphs.append(f"{DECLARATIONS}\n{fenced(interface.declarations)}")
    if missing & set(interface.undeclared):
        paragraphs.append(f"{NAMES} {', '.join(f'`{name}`' for name in interface.undeclared)}")
    return paragraphs
