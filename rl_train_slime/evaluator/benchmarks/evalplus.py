"""Labels for EvalPlus's two layouts: inputs with a reference solution, and a script of tests."""

import inspect
import json
import math
import textwrap
from typing import Any

from rl_train_slime.data.interface import parsed
from rl_train_slime.data.reading import Record
from rl_train_slime.data.reading.records import spelt_out
from rl_train_slime.evaluator.benchmarks import differential, mbpp_inputs

# Published scripts have two slips: one of HumanEval's fails every answer, and three of MBPP's assert nothing.
_REPAIRS = {
    "assert _poly(*candidate(*inp), inp) <=": "assert abs(_poly(*inp, candidate(*inp))) <=",
    "exact_match = exp == (out is not None)\n": "exact_match = exp == (out is not None)\n    assert exact_match\n",
}
_TOO_LARGE_TO_CROSS = 255  # One of this MBPP task's results has 128 million items.
_IN_ONE_PROCESS = "import gc\ngc.collect()\n"  # Tests that examine their process share it with the answer.


def is_release(record: Record) -> bool:
    return record.has("base_input")


def label_of(record: Record, *, plus: bool, mbpp_task: int | None = None) -> str:
    """A pytest file that compares the answer with the reference. `contract` only screened the inputs."""
    function = record.word("entry_point")
    if not function.isidentifier():
        raise ValueError("'entry_point' is not a function's name")
    record.need("base_input")
    inputs = _inputs(record, "base_input") + (_inputs(record, "plus_input") if plus else [])
    reference = record.text("prompt") + record.text("canonical_solution")
    if function not in reference or not parsed(reference):
        raise ValueError(f"'canonical_solution' is not Python that defines {function}")
    if not 0 <= (tolerance := record.number("atol") or 0.0) < math.inf:
        raise ValueError("'atol' must be a finite number, and 0 or more")
    arguments = f"{function!r}, {reference!r}, inputs, {tolerance!r}"
    return _preamble(mbpp_task) + "\n".join(
        [
            inspect.getsource(differential),
            inspect.getsource(mbpp_inputs),
            f"import json\nfrom solution import {function} as candidate\n",
            "def test_inputs():",
            f"    inputs = [with_types({mbpp_task}, each) for each in json.loads({json.dumps(inputs)!r})]",
            f"    compare_with_reference(candidate, {arguments})",
        ]
    )


def label_of_script(script: str, mbpp_task: int) -> str:
    return f"{_preamble(mbpp_task)}def test_inputs():\n{textwrap.indent(repaired(script), '    ')}"


def repaired(script: str) -> str:
    for slip, meant in _REPAIRS.items():
        script = script.replace(slip, meant)
    return script


def _preamble(mbpp_task: int | None) -> str:
    return _IN_ONE_PROCESS if mbpp_task == _TOO_LARGE_TO_CROSS else ""


def _inputs(record: Record, column: str) -> list[Any]:
    value = record.exact(column)
    inputs = (spelt_out(value, column) if isinstance(value, str) and value.strip() else value) or []
    if not isinstance(inputs, list) or not all(isinstance(each, list) for each in inputs):
        raise ValueError(f"'{column}' must be a list with a list of arguments for each call")
    return inputs
