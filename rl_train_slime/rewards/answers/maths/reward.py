"""The reward for a mathematical answer in `\\boxed{}`."""

import json
import re
from functools import partial

from rl_train_slime.errors import UserError
from rl_train_slime.rewards.answers.final_answer import FinalAnswer, UnreadableLabel, after_thinking, quoted
from rl_train_slime.rewards.answers.maths.copying import repeats_the_question
from rl_train_slime.rewards.answers.maths.pool import Pool
from rl_train_slime.rewards.contract import Answer, GraderFault, Status, Verdict, label_text
from rl_train_slime.rewards.once import Once
from rl_train_slime.rewards.tags import last_boxed
from rl_train_slime.sandbox import Limits

LONGEST = 1000
"""In characters, of a label or a box."""
_REMEMBERED_COMPARISONS = 4096  # The samples of one prompt often agree.
_ANOTHER_REWARDS = re.compile(r'"|####|\bassert\b')


class Math(FinalAnswer):
    """1 if the last `\\boxed{}` equals the label, and otherwise 0."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self._pool = Pool(limits)
        self._statuses: Once[Status] = Once(_REMEMBERED_COMPARISONS)

    def score(self, answer: Answer) -> Verdict:
        expected = answer_in_label(label_text(answer))
        if not (given := (last_boxed(after_thinking(answer)) or "").strip()):
            return Verdict(0.0, Status.NO_ANSWER, detail="nothing in a finished \\boxed{} after the thinking")
        if len(given) > LONGEST:
            return Verdict(0.0, Status.FAILED, detail=f"the box holds over {LONGEST:,} characters")
        if given == expected:
            return Verdict(1.0, Status.PASSED)
        if repeats_the_question(given, expected, str(answer.prompt)):
            return Verdict(0.0, Status.FAILED, detail=f"{quoted(given)} only repeats the question")
        key = json.dumps([expected, given]).encode()
        status = self._statuses.get(key, partial(self._pool.compare, expected, given))
        details = {
            Status.FAILED: f"{quoted(given)} does not pass for {quoted(expected)}",
            Status.TIMEOUT: f"comparing {quoted(given)} took over {self._limits.cpu_seconds:g} s of CPU time",
            Status.MEMORY: f"comparing {quoted(given)} took over {self._limits.memory_mb} MB",
        }
        return Verdict(float(status == Status.PASSED), status, detail=details.get(status, ""))

    def check_ready(self) -> None:
        try:
            status = self._pool.compare("\\frac{3}{4}", "0.75")
        except GraderFault as fault:
            raise UserError(f"The math reward cannot run: {fault}. Check that this Python has math-verify.") from fault
        if status != Status.PASSED:
            raise UserError(
                f"A trivial right answer gets the status {status} from the math reward. "
                "Raise sandbox.cpu_seconds or sandbox.memory_mb."
            )

    def close(self) -> None:
        self._pool.close()


def answer_in_label(label: str) -> str:
    """A label is the answer itself, or a solution that has it in a box."""
    latex = (last_boxed(label) or label).strip()
    is_balanced = last_boxed(f"\\boxed{{{latex} }}") == f"{latex} "
    if not (0 < len(latex) <= LONGEST and is_balanced) or _ANOTHER_REWARDS.search(latex):
        raise UnreadableLabel(label, f"an answer in LaTeX of up to {LONGEST:,} characters")
    return latex
