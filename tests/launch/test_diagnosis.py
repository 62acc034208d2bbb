from pathlib import Path

import pytest

from rl_train_slime.launch.diagnosis import DEAD_ENGINE, HOST_MEMORY, diagnose
from rl_train_slime.recipes import load_recipe

GPU_MEMORY = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.60 GiB. GPU 0 has a total capacity of 79 GiB"
)
WATCHDOG = (
    "[rank1]:[E1230 03:10:11.1 ProcessGroupNCCL.cpp:685] [Rank 1] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=9, OpType=ALLREDUCE, Timeout(ms)=600000) ran for 600012 milliseconds before timing out."
)
RAYS_LAST = """Traceback (most recent call last):
  File "train.py", line 69, in train
    ray.get(actor_model.async_train(rollout_id, rollout_data_ref))
ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.
\tclass_name: MegatronTrainRayActor
Worker exit detail: (1) The process is killed by SIGKILL by OOM killer due to high memory usage.
The Ray job ended as FAILED.
"""


def printed_by(actor, text):
    return "".join(f"\x1b[36m({actor} pid=71, ip=192.0.2.2)\x1b[0m {line}\n" for line in text.splitlines())


def traceback_of(error):
    return (
        f'Traceback (most recent call last):\n  File "model.py", line 7, in forward\n    step()\n    ^^^^^^\n{error}\n'
    )


def raised_in(actor, error, method="train"):
    """As the driver prints an exception from an actor's method."""
    wrapper = f"ray.exceptions.RayTaskError(X): \x1b[36mray::{actor}.{method}()\x1b[39m (pid=71, ip=127.0.0.1)"
    return traceback_of(wrapper) + traceback_of(error).partition("\n")[2]


def explain(log, launch="glm4-kodcode", earlier="", known=None, name="train.log"):
    Path(name).write_text(earlier + log)
    recipe, *overrides = launch.split()
    return diagnose(load_recipe(recipe, overrides), Path(name), [0, len(earlier.encode())], known)


@pytest.mark.parametrize(
    ("log", "launch", "words"),
    [
        (raised_in("MegatronTrainRayActor", GPU_MEMORY), "glm4-kodcode", "A GPU|parallel.tokens_per_gpu (now 4608)"),
        (raised_in("MegatronTrainRayActor", GPU_MEMORY), "qwen3-oci", "tokens_per_gpu|gpus.memory_share (now 0.4)"),
        (
            WATCHDOG + "\n" + printed_by("SGLangEngine", GPU_MEMORY),
            "glm4-kodcode",
            "was SGLang|lower gpus.memory_share",
        ),
        (traceback_of(GPU_MEMORY).replace("\n", "\n[rank1]: "), "quickstart", "A GPU|local.micro_batch"),
        (raised_in("MegatronTrainRayActor", GPU_MEMORY, "init"), "glm4-kodcode", "as it loaded|gpus.train"),
        (
            printed_by(
                "MegatronTrainRayActor", "[torch_memory_saver.cpp] CUresult error: 2 (out of memory) func=resume"
            ),
            "qwen3-oci reward=coderm",
            "A GPU|gpus.memory_share|GPU 7, move the reward model",
        ),
        (
            raised_in("A", "RuntimeError: unable to write to file </torch_1_2>: No space left on device (28)"),
            "glm4-kodcode",
            "Shared memory|--ipc=host",
        ),
        (raised_in("Worker", GPU_MEMORY), "countdown-es", "A GPU|es.batch"),
        (
            printed_by(
                "SGLangEngine", "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static."
            ),
            "qwen3-oci",
            "no room|Raise gpus.memory_share",
        ),
        (
            traceback_of("ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory."),
            "glm4-kodcode",
            "host's memory|sandbox.workers",
        ),
        (printed_by("MegatronTrainRayActor", WATCHDOG), "glm4-kodcode", "NCCL timed|slime.distributed-timeout-minutes"),
        (
            printed_by(
                "SGLangEngine", "[2026-01-02 03:04:05] Subprocess scheduler_0 (pid=9) crashed with exit code -9."
            ),
            "glm4-kodcode",
            "engine died|exit code -9|gpus.memory_share|run.restarts",
        ),
        (
            raised_in("RolloutManager", "httpx.HTTPStatusError: Server error '503' for url 'http://h:1/generate'"),
            "glm4-kodcode",
            "engine died",
        ),
        (
            raised_in("SGLangEngine", "ConnectionResetError: [Errno 104]").replace("(X)", "(ConnectionError)"),
            "glm4-kodcode",
            "engine died|from SGLangEngine|run.restarts",
        ),
        (raised_in("A", "OSError: [Errno 28] No space left on device"), "glm4-kodcode", "disk|keep_checkpoints"),
        (raised_in("A", "OSError: [Errno 24] Too many open files"), "glm4-kodcode", "open files|nofile"),
    ],
)
def test_a_known_failure_names_the_key_to_change(log, launch, words):
    message = explain(log + "\n" + RAYS_LAST, launch)
    assert [word for word in words.split("|") if word not in message] == []
    assert "ActorDiedError" not in message


def test_the_first_real_error_is_shown_with_its_frames_and_not_what_followed():
    peer = printed_by("Other", traceback_of("RuntimeError: [gloo] Connection closed by peer"))
    first = printed_by("MegatronTrainRayActor", traceback_of("ValueError: the \x07cause")).splitlines(keepends=True)
    interleaved = "".join(line + printed_by("SGLangEngine", "Decode batch") for line in first)
    message = explain(
        peer + interleaved + traceback_of("KeyError: later") + RAYS_LAST, earlier=traceback_of("IOError: x")
    )
    assert message.splitlines() == [
        "The first error in train.log, from MegatronTrainRayActor pid=71, ip=192.0.2.2:",
        '    File "model.py", line 7, in forward',
        "      step()",
        "  ValueError: the \\x07cause",
    ]


def test_an_actors_exception_is_shown_and_not_rays_wrapper():
    message = explain(raised_in("RolloutManager", "AssertionError: sizes differ"))
    assert "from RolloutManager.train" in message
    assert message.count("model.py") == 1
    assert message.endswith("  AssertionError: sizes differ")


def test_an_engines_own_exception_is_shown_for_its_death():
    log = printed_by("SGLangEngine", traceback_of("IndexError: bad token") + "SIGQUIT received. signum=None")
    assert "An SGLang engine died." in (message := explain(log))
    assert "IndexError: bad token" in message


def test_a_completion_that_quotes_an_error_is_no_evidence():
    sample = printed_by(
        "RolloutManager", f"Finish rollout: ['{WATCHDOG} {GPU_MEMORY}'], label: with raises(\nValueError)"
    )
    assert explain(sample) is None
    assert "ActorDiedError" in (message := explain(sample + RAYS_LAST))
    assert "class_name: MegatronTrainRayActor" in message
    assert "memory" not in message


def test_evidence_from_outside_the_log():
    assert "host's memory" in explain(RAYS_LAST, known=HOST_MEMORY)
    assert "gpus.colocate" in explain("", "qwen3-oci", known=HOST_MEMORY)
    assert "gpus.colocate" not in explain("", known=HOST_MEMORY)
    assert "engine died" in explain("Decode batch", known=DEAD_ENGINE, name="sglang.log")
    assert "That was SGLang" in explain(GPU_MEMORY, known=DEAD_ENGINE, name="sglang.log")
    assert "gpus.reward" in explain(GPU_MEMORY, name="coderm.log")
