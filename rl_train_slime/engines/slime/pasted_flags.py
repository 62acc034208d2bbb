"""slime's own converter takes a model's flags, so people paste them. Ours reads config.json, and only compares."""

from collections.abc import Iterator, Sequence

from rl_train_slime.checkpoints.megatron_arguments import same_setting
from rl_train_slime.engines.slime.flag_table import recorded_table, words
from rl_train_slime.errors import did_you_mean, refuse_if_any
from rl_train_slime.models.architecture import LLAMA3_SCALING, Architecture
from rl_train_slime.models.megatron_flags import ModelFlag, model_flags

OWN_OPTIONS = ("hf-checkpoint", "save", "force", "verify")
# How a run computes, splits or pads the model. Megatron decides all of that as it loads.
WITHOUT_EFFECT = {
    *("bf16", "fp16", "seq-length", "max-position-embeddings", "make-vocab-size-divisible-by", "padded-vocab-size"),
    *("tensor-model-parallel-size", "pipeline-model-parallel-size", "context-parallel-size", "sequence-parallel"),
    *("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers", "use-cpu-initialization"),
    *("no-rope-fusion", "no-gradient-accumulation-fusion", "no-masked-softmax-fusion", "no-persist-layer-norm"),
    *("attention-backend", "attention-softmax-in-fp32", "attention-dropout", "hidden-dropout", "transformer-impl"),
    *("accumulate-allreduce-grads-in-fp32", "use-mcore-models", "no-position-embedding", "tokenizer-type"),
    *("tokenizer-model", "expert-model-parallel-size", "expert-tensor-parallel-size", "micro-batch-size", "seed"),
    *("no-bias-swiglu-fusion", "no-bias-dropout-fusion", "allgather-cp"),
}
# Other flags can say the same, so leaving one of these out proves nothing.
OPTIONAL_SWITCHES = ("use-rotary-position-embeddings", "group-query-attention")


def check_pasted_flags(arguments: Sequence[str], model: Architecture, model_name: str) -> list[str]:
    """Refuses those that disagree with the model. Returns warnings."""
    flags = model_flags(model, tp=1)
    scaling = float(LLAMA3_SCALING["factor"] if model.llama3_scaling else 1)
    expected: dict[str, ModelFlag] = flags | {
        "position-embedding-type": "rope",
        "rope-type": "rope",
        "rotary-scaling-factor": scaling,
        "rope-scaling-factor": scaling,
        "ckpt-format": "torch_dist",
    }
    pasted = list(_parsed(arguments))
    problems = [problem for name, given in pasted if (problem := _problem(name, given, expected))]
    refuse_if_any(f"These flags do not agree with {model_name}. None is needed, so correct or drop them:", problems)
    names = {name for name, _ in pasted}
    absent = [
        f"--{name}" for name, value in flags.items() if value is True and name not in (*names, *OPTIONAL_SWITCHES)
    ]
    if "num-layers" in names and absent:
        return [
            f"Warning: the model also needs {' '.join(absent)}. The checkpoint is right, but a launch of your own "
            "with the flags that you gave would not be."
        ]
    return []


def _parsed(arguments: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Each flag with its values. Words before the first flag come under an empty name."""
    starts = [index for index, word in enumerate(arguments) if word.startswith("--") or index == 0]
    for start, end in zip(starts, [*starts[1:], len(arguments)], strict=False):
        if not arguments[start].startswith("--"):
            yield "", list(arguments[start:end])
            continue
        name, has_value, value = arguments[start][2:].partition("=")
        yield name.replace("_", "-"), [value] * bool(has_value) + list(arguments[start + 1 : end])


def _problem(name: str, given: list[str], expected: dict[str, ModelFlag]) -> str | None:
    if name in WITHOUT_EFFECT:
        count = recorded_table()[name].nargs
        return None if len(given) == count else f"--{name} takes {count or 'no'} value, and got {len(given)}."
    if not name:
        return f"'{' '.join(given)}' follows no flag."
    shown = " ".join([f"--{name}", *given])
    if name not in expected and name not in recorded_table():
        return f"--{name} is not a flag. {did_you_mean(name, [*OWN_OPTIONS, *expected, *WITHOUT_EFFECT])}"
    if name not in expected:
        return f"{shown}: it is neither a setting of this model, nor known to leave a checkpoint as it is."
    value = expected[name]
    if value is False:
        return f"{shown}: this model has no such setting."
    if len(given) == len(words(value)) and all(map(_same_word, given, words(value))):
        return None
    return f"{shown}: its config.json means {' '.join([f'--{name}', *words(value)])}."


def _same_word(given: str, expected: str) -> bool:
    try:
        return given == expected or (
            float(given) == int(expected) if expected.isdecimal() else same_setting(float(given), float(expected))
        )
    except ValueError:
        return False
