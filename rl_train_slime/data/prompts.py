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
TAGGED_ANSWERS = {
    "acecode": (
        "Work the problem out between <reasoning> and </reasoning>. Then give the whole solution in Python, with its "
        "imports, between <answer> and </answer>. Write nothing outside those two blocks."
    ),
    "coder1": (
        "Work the problem out between <think> and </think>. Then give the whole solution in one fenced block of "
        "Python, between <answer> and </answer>. Write nothing outside those two blocks."
    ),
}
"""What takes the place of ANSWER for these rewards."""
EXPRESSION = (
    "Use each number exactly once, with only + - * / and brackets. Work it out between <think> and </think>. Then, on "
    "the next line, put the expression alone, with no equals sign, between <answer> and </answer>."
)
NUMBER = "Work it out step by step. End with a line that has #### and then the answer, as a number alone."
BOX = "Work it out step by step, and put the final answer in one \\boxed{}."
REACTION_CLASS = """Which of these classes is it in?
1. Alkylation or arylation of a heteroatom
2. Acylation, or a related process
3. Formation of a carbon-carbon bond
4. Formation of a heterocycle
5. Protection
6. Deprotection
7. Reduction
8. Oxidation
9. Interconversion of functional groups
10. Addition of a functional group
Think it through, then put the class's number alone between <answer> and </answer>."""
_FOR_CODE = (EXAMPLE, STARTER, DECLARATIONS, NAMES, STDIO, ANSWER, *TAGGED_ANSWERS.values())
_ADDITION = re.compile(
    "|".join(re.escape(f"\n\n{each}") for each in (*_FOR_CODE, EXPRESSION, NUMBER, BOX, REACTION_CLASS))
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
