from pathlib import Path
from typing import Annotated

import typer

from rl_train_slime.cli.arguments import expanded

SOME_ROWS_HAVE_NO_REWARD = 3  # 1 and 2 are taken by mistakes, after which there is no OUT.


def score(
    file: Annotated[Path, typer.Argument(help="JSONL rows of prompt, response and label. A pipe works too.")],
    reward: Annotated[
        str, typer.Option(metavar="NAME", help="Such as kodcode, module:function or 'kodcode+0.5*coderm'.")
    ],
    out: Annotated[Path, typer.Option("--out", metavar="OUT", help="Where the scored rows go. It may be FILE.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=VALUE", help="The recipe keys sandbox.* and model.thinking.")
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Also run these tests, and report how well the reward agrees with them."),
    ] = None,
) -> None:
    """Grade a file of answers.

    Writes each row again with reward, status, tests_passed, tests_total and detail. If the grader fails on a row,
    its reward is null, OUT is still written, and the exit status is 3.
    """
    from rl_train_slime.scoring.command import score_file

    summary = score_file(expanded(file), expanded(out), reward, overrides or (), against)
    print(summary.describe())
    raise typer.Exit(SOME_ROWS_HAVE_NO_REWARD if summary.errors else 0)
