"""Grades a batch that is spread over the trainer's processes."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from rl_train_slime.engines.faults import FaultTally
from rl_train_slime.rewards import Answer, Grader, GraderFault, Verdict


def gathered(items: list[Any]) -> list[Any]:
    """Every process's items, in rank order."""
    if not torch.distributed.is_initialized():
        return items
    parts: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(parts, items)
    return [item for part in parts for item in part]


def grade_together(grader: Grader, answers: Sequence[Answer], tally: FaultTally) -> list[Verdict]:
    """Every process's verdicts, in rank order. If there are too many faults, every process raises the same error."""
    mine, reasons = [], []
    # A dead grader takes seconds to fail on each answer, so a process gives up once its own share is over the limit.
    own_tally = copy.deepcopy(tally)
    try:
        for verdict in grader.stream(answers):
            own_tally.add(verdict)
            mine.append(verdict)
    except GraderFault as fault:
        reasons.append(str(fault))
    if reasons := gathered(reasons):
        raise GraderFault(reasons[0])
    everyone = gathered(mine)
    for verdict in everyone:
        tally.add(verdict)
    return everyone
