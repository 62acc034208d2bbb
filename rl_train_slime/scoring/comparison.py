"""The part of the summary that `--against` adds."""

from collections import Counter

from rl_train_slime.rewards import Answer, Status, Verdict
from rl_train_slime.rewards.mix import parts_of
from rl_train_slime.rewards.thinking import UNFINISHED
from rl_train_slime.scoring.agreement import Agreement, Figures
from rl_train_slime.scoring.causes import Causes


class Comparison:
    def __init__(self, reward: str, against: str) -> None:
        self._reward, self._against = reward, against
        self._agreement = Agreement()
        self._causes = Causes()
        self._statuses: Counter[Status] = Counter()
        self._unfinished = self.left_out = 0

    def add(self, answer: Answer, verdict: Verdict, tested: Verdict) -> None:
        self._statuses[tested.status] += 1
        self._unfinished += tested.detail == UNFINISHED != verdict.detail
        if tested.status == Status.ERROR:
            self._causes.add(tested.detail)
        if verdict.reward is None or tested.reward is None:
            self.left_out += 1
        else:
            self._agreement.add(answer, verdict.reward, tested.status == Status.PASSED)

    def describe(self) -> list[str]:
        figures = self._agreement.figures()
        lines = [
            f"How {self._reward} agrees with the tests of {self._against}, over {figures.rows:,} rows:",
            *_within_problems(figures),
            _line("mean, passing", figures.mean_passing, "the reward of answers that pass every test"),
            _line("mean, failing", figures.mean_failing, "that of the other answers"),
            _line("AUC", figures.auc, "over all rows, so it also counts telling easy problems from hard ones"),
        ]
        lines.append(
            "By the tests: " + ", ".join(f"{count:,} {status}" for status, count in self._statuses.most_common())
        )
        if self._unfinished:
            lines.append(
                f"{self._against} fails {self._unfinished:,} rows for having {UNFINISHED}, which {self._reward} still "
                "scored. Add model.thinking=true to treat them as training does, or compare with another test reward."
            )
        if self._against in parts_of(self._reward):
            lines.append(f"{self._against} is itself a part of the reward, so this says little about the other parts.")
        if self.left_out:
            lines.append(f"Rows left out because a grader failed on them: {self.left_out:,}.")
        if causes := self._causes.describe():
            lines += [f"The commonest causes for {self._against}:", *causes]
        return lines


def _within_problems(figures: Figures) -> list[str]:
    if not figures.pairs:
        cause = "No problem has both a passing and a failing answer, so the order within a problem cannot be judged."
        lone_answers = figures.rows and not figures.problems_with_choice
        return [cause + (" Give several answers to each, with the same prompt and label." if lone_answers else "")]
    pairs = f"pass/fail pairs: {figures.pairs:,}, in problems: {figures.problems_with_pairs:,}"
    choices = f"problems with several answers: {figures.problems_with_choice:,}"
    return [
        _line("pairs in order", figures.pairs_in_order, f"within a problem, where 0.5 is chance ({pairs})"),
        _line("top pick", figures.top_pick, f"the pass rate of the answer with the highest reward ({choices})"),
        _line("random pick", figures.random_pick, "that of any answer"),
        _line("best pick", figures.best_pick, "the most that a reward could reach"),
    ]


def _line(name: str, value: float | None, meaning: str) -> str:
    return f"{name:<14}{'none' if value is None else f'{value:.4f}':>10}  {meaning}"
