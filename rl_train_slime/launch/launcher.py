"""Run a recipe: check it, prepare its run directory, and hand its plan to the supervisor."""

import importlib.metadata
import os
import signal
import subprocess
import sys
from collections.abc import Mapping

from rl_train_slime.data.rows import Row
from rl_train_slime.engines.plan import Plan
from rl_train_slime.files import write_json
from rl_train_slime.launch import reward_server
from rl_train_slime.launch.environments import environment_python, our_requirements, package_path
from rl_train_slime.launch.planning import make_plan
from rl_train_slime.launch.preflight import preflight
from rl_train_slime.launch.resume import locked, resume_step
from rl_train_slime.launch.summary import describe, write_summary
from rl_train_slime.models.source import fetch_model
from rl_train_slime.recipes import Recipe
from rl_train_slime.runs import RunDir, Split

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def launch(recipe: Recipe) -> int:
    """Train, and return the trainer's exit status."""
    checked = preflight(recipe)
    recipe, sources = checked.recipe, [checked.model]
    if reward_server.is_ours_to_start(recipe):
        sources.append(reward_server.model_of(recipe))
    downloads = any(source.missing_weights() for source in sources)
    model, *_ = [fetch_model(source) for source in sources]
    if downloads:
        checked = preflight(recipe)  # The first pass saw no weights, and perhaps only a recorded config.json.
    for note in checked.notes:
        print(note, flush=True)
    python = trainer_python(recipe)
    plan = make_plan(recipe, model, python)
    if python != sys.executable:
        paths = filter(None, [str(package_path()), plan.env.get("PYTHONPATH") or os.environ.get("PYTHONPATH")])
        plan = plan.model_copy(update={"env": plan.env | {"PYTHONPATH": os.pathsep.join(paths)}})
    return run_plan(recipe, plan, checked.data)


def trainer_python(recipe: Recipe) -> str:
    if recipe.engine == "slime" or _has_local_packages():
        return sys.executable
    return environment_python("local", [our_requirements("local")])


def _has_local_packages() -> bool:
    """The local engine leans on details of TRL, so only the pinned releases will do."""
    pins = (requirement.partition("==") for requirement in our_requirements("local"))
    try:
        return all(importlib.metadata.version(name).partition("+")[0] == pin for name, _, pin in pins if pin)
    except importlib.metadata.PackageNotFoundError:
        return False


def run_plan(recipe: Recipe, plan: Plan, data: Mapping[Split, list[Row]], *, loopback_only: bool = False) -> int:
    run = RunDir(recipe.run_dir)
    with locked(run) as lock:
        step = resume_step(recipe, data)
        # slime has nothing left to do after its last save, but the local engine has still to export the model.
        if step == recipe.steps and (run.summary_file.exists() or recipe.engine == "slime"):
            print(f"{run.path} has already finished. Raise train.steps to go on, or choose another run.dir.")
        else:
            _prepare(run, recipe, plan, data, step)
            print(*plan.notes, f"Training steps {step + 1} to {recipe.steps} in {run.path}", sep="\n", flush=True)
            if status := _supervise(run, lock, loopback_only):
                if run.stop_file.exists():
                    print(run.stop_file.read_text(encoding="utf-8"), end="", file=sys.stderr)
                print(f"The run stopped with status {status}. Its logs are in {run.path}", file=sys.stderr)
                return status
        print(describe(write_summary(run, recipe)))
    return 0


def _prepare(run: RunDir, recipe: Recipe, plan: Plan, data: Mapping[Split, list[Row]], step: int) -> None:
    run.write_recipe(recipe)
    run.rewind(step)
    for split, rows in data.items():
        run.stage(split, rows)
    write_json(run.plan_file, plan.model_dump())


def _supervise(run: RunDir, lock: int, loopback_only: bool) -> int:
    command = [sys.executable, "-P", "-m", "rl_train_slime.launch.supervisor", str(run.path), str(os.getpid())]
    # A session of its own keeps Ctrl-C from reaching Ray directly, so that things stop in order.
    supervisor = subprocess.Popen(
        command + ["loopback-only"] * loopback_only, stdin=subprocess.DEVNULL, start_new_session=True, pass_fds=[lock]
    )
    # nohup sets SIGHUP to be ignored, and that choice stands.
    handled = [each for each in STOP_SIGNALS if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN]
    previous = {each: signal.signal(each, lambda number, _: supervisor.send_signal(number)) for each in handled}
    try:
        status = supervisor.wait()
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler)
    return status if status >= 0 else 128 - status
