import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_train_slime.rewards.extraction import code_blocks, final_text
from rl_train_slime.rewards.harness.program import choose_program

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
prose = st.text(st.characters(exclude_characters="`<", exclude_categories=["Cs"]), max_size=40)
code = st.lists(st.from_regex(r"[a-z][a-z =():]{0,20}", fullmatch=True), min_size=1, max_size=4).map("\n".join)


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("plain", "plain"),
        ("<think>a</think>b</think>c", "c"),
        ("<think>still thinking", ""),
        ("a</think>b<think>again", ""),
        ("done<|im_end|>\n<|endoftext|>", "done"),
        ("done<|user|>", "done"),
        ("done</s>", "done"),
        ("done<\uff5cend\u2581of\u2581sentence\uff5c>", "done"),
        ("'<|im_end|>' is a token", "'<|im_end|>' is a token"),
    ],
)
def test_final_text(response, expected):
    assert final_text(response) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("```Python3\nx = 1\n```", ["x = 1"]),
        ("Here: ```python\nx = 1\n``` Done.", ["x = 1"]),
        ("```python\nx = 1```", ["x = 1"]),
        ("Use `x`: ```python\nx = 1\n```", ["x = 1"]),
        ("~~~python\nx = 1\n~~~", ["x = 1"]),
        ("```python title=a.py\nx = 1\n```", ["x = 1"]),
        ("1. Step\n    ```python\n    if x:\n        y\n    ```", ["if x:\n    y"]),
        ("```bash\nls\n```\n```python\nx = 1\n```", ["x = 1"]),
        ("Use ``` to open a block.\n```python\nx = 1\n```", ["x = 1"]),
        ("```python\nx = '```'\n```", ["x = '```'"]),
        ("```python\ndef f():\n    '''\n    ```\n    '''\n```", ["def f():\n    '''\n    ```\n    '''"]),
        ("````python\n'''\n```\n'''\n````", ["'''\n```\n'''"]),
        ("```python\nx = 1\n", []),
        ("```python\n\n```", []),
        ("```python\nx = 1\n```\n```python\nprint(", ["x = 1"]),
        ("```python\nx = (\nAgain:\n```python\nx = 1\n```", ["x = 1"]),
    ],
)
def test_code_blocks(text, expected):
    assert code_blocks(text) == expected


@seeded
@given(thinking=st.text(), parts=st.lists(st.tuples(prose, code), max_size=4), newline=st.sampled_from(["\n", "\r\n"]))
def test_blocks_survive_any_thinking_and_prose(thinking, parts, newline):
    text = "".join(f"{words}\n```python\n{block}\n```\n" for words, block in parts).replace("\n", newline)
    assert code_blocks(final_text(f"{thinking}</think>{text}<|im_end|>")) == [block for _, block in parts]


@seeded
@given(st.lists(st.sampled_from(["```", "`", "python", "\n", "\r", "    ", "x", "#", "</think>"])).map("".join))
def test_any_jumble_gives_only_blocks_with_code(text):
    assert all(block.strip() for block in code_blocks(final_text(text)))


DEMOS = [
    "print(f(1))",
    ">>> f(1)\n1",
    "x = f(input())",
    "def test_f(): assert f(1)",
    "pip install f",
    "f(1)  # (",
    "def g(): 0",
]


@seeded
@given(versions=st.lists(st.integers(0, 99), min_size=1, max_size=3), data=st.data())
def test_the_last_definition_is_chosen_with_its_helpers_wherever_the_demos_stand(versions, data):
    blocks = ["import math\ndef helper(n): return math.prod([n])", *(f"def f(_): return helper({n})" for n in versions)]
    for demo in data.draw(st.lists(st.sampled_from(DEMOS), max_size=4)):
        blocks.insert(data.draw(st.integers(0, len(blocks))), demo)
    space = {}
    for part in choose_program(blocks, {"f"}).compile():
        exec(part, space)
    assert space["f"](0) == versions[-1]
    assert not {"x", "g", "test_f"} & set(space)


def test_a_mention_of_the_thinking_tag_is_not_thinking():
    response = "```python\ntag = re.compile(r' *<think>')\n```\nIt finds `<think>`."
    assert final_text(response + " </s>\n" * 1000) == response
    assert final_text(f"Let me see.<think>\n{response}") == final_text(f"<think>So: {response}") == ""
