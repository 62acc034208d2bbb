import ast

import pytest

from rl_train_slime.data.rows import read_rows
from rl_train_slime.errors import UserError
from rl_train_slime.rewards import Answer, Grader, Status


def problems(as_asserts):
    return read_rows("bundled:train", as_asserts=as_asserts) + read_rows("bundled:eval", as_asserts=as_asserts)


def test_whole_families_are_held_out():
    train, held_out = ({row.metadata["family"] for row in read_rows(f"bundled:{split}")} for split in ("train", "eval"))
    assert len(held_out) >= 15
    assert not train & held_out


def test_no_problem_appears_twice():
    rows = problems(True)
    assert len({row.prompt[0]["content"] for row in rows}) == len(rows) >= 300


@pytest.mark.parametrize(("reward", "as_asserts"), [("kodcode", False), ("oci", True)])
def test_every_reference_passes(reward, as_asserts):
    rows = problems(as_asserts)
    with Grader(reward) as grader:
        verdicts = grader.grade(Answer("", f"</think>\n```python\n{r.metadata['reference']}```", r.label) for r in rows)
    assert [row.metadata["id"] for row, v in zip(rows, verdicts, strict=True) if v.status is not Status.PASSED] == []


def test_prompts_name_the_function_and_no_constant_passes():
    for row in problems(True):
        comparisons = [statement.test for statement in ast.parse(row.label).body]
        assert all(f"`{comparison.left.func.id}(" in row.prompt[0]["content"] for comparison in comparisons)
        assert len({ast.unparse(comparison.comparators[0]) for comparison in comparisons}) > 1


def test_a_misspelt_split():
    with pytest.raises(UserError, match="Did you mean 'bundled:eval'"):
        read_rows("bundled:evals")
