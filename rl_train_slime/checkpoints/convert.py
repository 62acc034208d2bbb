"""From a Hugging Face model to a torch_dist checkpoint."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from rl_train_slime.checkpoints import comparison
from rl_train_slime.checkpoints.dist_reader import DistCheckpoint, DistWeights
from rl_train_slime.checkpoints.dist_writer import write_step
from rl_train_slime.checkpoints.hugging_face import Safetensors
from rl_train_slime.checkpoints.layout import EMBEDDINGS, OUTPUT, hugging_face_shapes, shape_problems, weights_of
from rl_train_slime.checkpoints.locations import RELEASE, TRACKER
from rl_train_slime.checkpoints.origin import write_origin
from rl_train_slime.checkpoints.staging import Target, sync
from rl_train_slime.errors import refuse_if_any, some_of
from rl_train_slime.files import write_text
from rl_train_slime.models.architecture import Architecture, read_architecture
from rl_train_slime.models.source import ModelSource, fetch_model
from rl_train_slime.models.tensor_files import FLOAT_BYTES
from rl_train_slime.progress import byte_progress

# Older Llama files hold this buffer. transformers ignores it too, and computes it from the config.
DERIVED = ".rotary_emb.inv_freq"


def convert_model(model: ModelSource, folder: Path, *, force: bool = False, verify: bool = False) -> str:
    """Returns a line that says what was written."""
    architecture = read_architecture(model.config, model.name)
    target = Target.checked(folder, force, [model.folder] if model.folder else [])
    with target.staged() as staged:
        if model.on_hub and model.missing_weights():
            target.require_space(architecture.parameters * FLOAT_BYTES["BF16"])  # Rather than after the download.
            model = fetch_model(model)
            architecture = read_architecture(model.config, model.name)
        source = Safetensors.of(model)
        size = sum(source.tensors[name].nbytes for name in _checked_tensors(source, architecture))
        target.require_space(size)
        with byte_progress("Converting", size) as advance:
            write_step(staged / RELEASE, source, architecture, advance)
        write_origin(staged, model)
        sync(staged)
        if verify:
            comparison.verify(DistWeights(DistCheckpoint(staged / RELEASE), architecture, model.name), source)
        write_text(staged / TRACKER, [RELEASE])
    done = "Converted and verified" if verify else "Converted"
    return f"{done} {model.name} ({architecture.family.name}, {size / 1e9:.3g} GB) in {folder}"


def _checked_tensors(source: Safetensors, model: Architecture) -> list[str]:
    """The names of those to convert."""
    weights = weights_of(model)
    expected = hugging_face_shapes(weights)
    found = {name: tensor for name, tensor in source.tensors.items() if not name.endswith(DERIVED)}
    problems = []
    # Some tied models, such as the smaller Qwen3 ones, store the matrix twice.
    if model.tied_embeddings and found.keys() >= {EMBEDDINGS, OUTPUT}:
        del found[OUTPUT]
        if not _output_is_a_copy(source):
            problems.append(f"{OUTPUT} differs from {EMBEDDINGS}, although tie_word_embeddings makes them one.")
    problems += shape_problems({name: tensor.shape for name, tensor in found.items()}, expected)
    if odd := [f"{name} is {tensor.dtype}" for name, tensor in found.items() if tensor.dtype not in FLOAT_BYTES]:
        problems.append(f"Quantized, or not bf16, fp16 or fp32: {some_of(odd)}.")
    # Megatron joins these into one tensor, which has one type.
    by_type: dict[str, dict[str, str]] = defaultdict(dict)
    for weight in weights:
        by_type[weight.key] |= {found[span.name].dtype: span.name for span in weight.spans if span.name in found}
    for examples in by_type.values():
        if len(examples) > 1 and not odd:
            problems.append(f"Of mixed types: {some_of(f'{name} is {dtype}' for dtype, name in examples.items())}.")
    refuse_if_any(f"The tensors in {source.folder} do not fit its config.json:", problems)
    return list(expected)


def _output_is_a_copy(source: Safetensors) -> bool:
    return source.tensors[OUTPUT] == source.tensors[EMBEDDINGS] and all(
        np.array_equal(data, source.read(EMBEDDINGS, rows)) for _, rows, data in source.blocks_of(OUTPUT)
    )
