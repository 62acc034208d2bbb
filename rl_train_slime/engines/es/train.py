"""The ES engine's trainer process. It is started by the launcher, on a prepared run directory.

Usage: train RUN_DIR MODEL_FOLDER cpu|cuda WORKERS
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from rl_train_slime.engines.es import pool
from rl_train_slime.engines.es.session import Session, Track
from rl_train_slime.errors import UserError
from rl_train_slime.rewards import GraderFault
from rl_train_slime.runs import RunDir


@contextlib.contextmanager
def tracking(run: RunDir) -> Iterator[Track]:
    if not os.environ.get("WANDB_API_KEY"):
        yield lambda step, figures: None
        return
    import wandb

    with wandb.init(name=run.path.name, config=run.read_recipe().model_dump(exclude={"env"})) as tracker:
        # W&B's own step cannot go back, as a resumed run's does.
        tracker.define_metric("*", step_metric="step")
        yield lambda step, figures: tracker.log({"step": step, **figures})


def main(run_dir: str, model: str, device: str, workers: str) -> None:
    run = RunDir(Path(run_dir))
    joins = bool(run.read_recipe().ray.address)
    try:
        with pool.started(int(workers), on_gpu=device == "cuda", joins=joins) as started, tracking(run) as track:
            Session(run, started, track).train(model, device)
    except (GraderFault, UserError) as reason:
        run.note_stop(str(reason))
        sys.exit(1)
    except pool.WorkerLost as lost:
        sys.exit(f"A worker has died, perhaps because memory ran out. The same command resumes the run. {lost}")


if __name__ == "__main__":
    main(*sys.argv[1:])
