"""Runs cases: a program for each one's input, or a call of one function for each one's arguments."""

import contextlib
import copy
from functools import partial
from typing import Any

from rl_train_slime.rewards.crossing.frames import framed
from rl_train_slime.rewards.harness import guest
from rl_train_slime.rewards.harness.case_lists import Cases, read_json
from rl_train_slime.rewards.harness.matching import is_same_value, text_difference
from rl_train_slime.rewards.harness.program import UNPARSABLE, choose_program, choose_script
from rl_train_slime.rewards.harness.remote_answer import RemoteAnswer, with_remote_answer
from rl_train_slime.rewards.harness.tally import Tally, describe
from rl_train_slime.sandbox import Host, describe_status

_SPARE_OUTPUT_BYTES = 8 << 20  # Beyond twice what is expected.
_HOLDER = "Solution"  # LeetCode's starter code makes the function a method of this class.
_SECONDS_A_CASE, _SECONDS_A_BYTE = 1e-3, 50e-9  # What feeding and checking costs the tests' process.


def problem_of(cases: Cases) -> "Programs | Calls":
    return Calls(cases, cases.function) if cases.function else Programs(cases)


class Programs:
    note = ""

    def __init__(self, cases: Cases) -> None:
        self._cases = [
            (_text(a).encode(errors="replace"), _text(b)) for a, b in zip(cases.inputs, cases.outputs, strict=True)
        ]
        self.total = len(self._cases)

    def grade(self, prompt: str, blocks: list[str], host: Host) -> Tally:
        try:
            instructions = framed(guest.as_script(choose_script(blocks).compile()))
        except UNPARSABLE as error:
            return Tally(0, self.total, f"the answer did not load: {describe(error)}")
        failures = [_failure(instructions, given, expected, host) for given, expected in self._cases]
        return Tally.of([failure and f"case {number}: {failure}" for number, failure in enumerate(failures, start=1)])


def _text(value: Any) -> str:
    """APPS gives some as lists of lines."""
    return "\n".join(map(_text, value)) + "\n" if isinstance(value, list) else str(value)


def _failure(instructions: bytes, given: bytes, expected: str, host: Host) -> str | None:
    host.allow(_SECONDS_A_CASE + _SECONDS_A_BYTE * len(expected))
    ran = host.run_guest(instructions, given, 2 * len(expected) + _SPARE_OUTPUT_BYTES)
    if ran is None:
        return "printed far too much"
    if ran.status == guest.OUT_OF_MEMORY:
        raise MemoryError
    if ran.status:
        return ran.said.decode(errors="replace").partition("\n")[0] or describe_status(ran.status)
    return text_difference(ran.printed.decode(errors="replace"), expected)


class Calls:
    note = ""

    def __init__(self, cases: Cases, function: str) -> None:
        self._function, self.total = function, len(cases.inputs)
        self._inputs, outputs = cases.inputs, cases.outputs
        if all(isinstance(each, str) for each in (*self._inputs, *outputs)):  # LiveCodeBench: JSON, a line each.
            with contextlib.suppress(ValueError):  # Then they are only strings.
                arguments = [[read_json(line) for line in text.split("\n") if line.strip()] for text in self._inputs]
                self._inputs, outputs = arguments, list(map(read_json, outputs))
        self._inputs = [each if isinstance(each, list | tuple) else [each] for each in self._inputs]
        # Some of APPS wraps every result in a list. The label cannot show whether it does, or expects such lists.
        is_wrapped = all(isinstance(each, list) and len(each) == 1 for each in outputs)
        self._readings = [[each[0] for each in outputs], outputs] if is_wrapped else [outputs]

    def grade(self, prompt: str, blocks: list[str], host: Host) -> Tally:
        names = (self._function, _HOLDER)
        program = choose_program(blocks, set(names))
        return with_remote_answer(self._call_each, program, names, host, total=self.total, conveniences=True)

    def _call_each(self, answer: RemoteAnswer) -> Tally:
        outcomes = [self._outcomes(answer, number) for number in range(self.total)]
        return max(map(Tally.of, zip(*outcomes, strict=True)), key=lambda tally: tally.passed)

    def _outcomes(self, answer: RemoteAnswer, number: int) -> list[str | None]:
        """One for each reading of the outputs."""
        try:
            result = self._find(answer)(*copy.deepcopy(self._inputs[number]))
            matches = list(map(partial(is_same_value, result), (outputs[number] for outputs in self._readings)))
        except MemoryError:
            raise
        except BaseException as error:
            return [f"case {number + 1}: {describe(error)}"] * len(self._readings)
        return [None if match else f"case {number + 1}: wrong result" for match in matches]

    def _find(self, answer: RemoteAnswer) -> Any:
        if _HOLDER in answer.values and hasattr(answer.values[_HOLDER], self._function):
            return getattr(answer.values[_HOLDER](), self._function)
        if self._function not in answer.values:
            raise NameError(f"the answer does not define {self._function}")
        return answer.values[self._function]
