"""What a verdict says about its label, rather than about the answer or the grader."""

import re

from rl_train_slime.rewards.contract import LastingFault, Status, Verdict
from rl_train_slime.rewards.harness.tally import WASM_LACKS

# Every reward words a label's fault so. A mix puts the part's name first.
_CAUSE = re.compile(rf"(?:\w+: )?(?:the label |{WASM_LACKS})")
_ONE_PROCESS = "the tests ran in one process with the answer, because they "


class LabelFault(LastingFault):
    """The grader works, but can give no verdict on any answer to this label."""


def is_label_fault(verdict: Verdict) -> bool:
    return verdict.status == Status.ERROR and bool(_CAUSE.match(verdict.detail))


def one_process_reason(verdict: Verdict) -> str:
    """Return why the tests shared the answer's process, as in "use inspect". Empty if they did not."""
    _, said, reason = verdict.detail.rpartition(_ONE_PROCESS)
    return reason if said else ""
