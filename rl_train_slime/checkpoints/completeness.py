"""Does a Hugging Face model have exactly the tensors that its config.json calls for?"""

import numpy as np

from rl_train_slime.checkpoints.hugging_face import Safetensors
from rl_train_slime.checkpoints.layout import (
    EMBEDDINGS,
    OUTPUT,
    hugging_face_shapes,
    shape_problems,
    type_problems,
    weights_of,
)
from rl_train_slime.errors import UserError, refuse_if_any, some_of
from rl_train_slime.models.architecture import Architecture, read_architecture
from rl_train_slime.models.source import ModelSource
from rl_train_slime.models.tensor_files import Tensor

# Older Llama files hold this buffer. transformers ignores it too, and computes it from the config.
DERIVED = ".rotary_emb.inv_freq"


def whole_weights(model: ModelSource) -> Safetensors:
    """For the local engine's models. Of a family that we have no description of, only the files can be checked."""
    if model.config.get("quantization_config"):
        raise UserError(f"{model.name} is quantized. Use its bf16, fp16 or fp32 weights.")
    source = Safetensors.of(model)
    if wrapped := adapter_layers(source):
        raise UserError(
            f"{model.name} was saved with an adapter's layers in it, which transformers would not load: "
            f"{some_of(wrapped)}. Save it again after peft's merge_and_unload."
        )
    try:
        architecture = read_architecture(model.config, model.name)
    except UserError:
        return source
    checked_tensors(source, architecture)
    return source


def adapter_layers(source: Safetensors) -> list[str]:
    """The tensors which show that the model was saved while peft wrapped it."""
    return [name for name in source.tensors if ".lora_" in name or ".base_layer." in name]


def checked_tensors(source: Safetensors, model: Architecture) -> dict[str, Tensor]:
    """Without those that transformers ignores."""
    found = {name: tensor for name, tensor in source.tensors.items() if not name.endswith(DERIVED)}
    problems = []
    # Some tied models, such as the smaller Qwen3 ones, store the matrix twice.
    if model.tied_embeddings and found.keys() >= {EMBEDDINGS, OUTPUT}:
        del found[OUTPUT]
        if not _output_is_a_copy(source):
            problems.append(f"{OUTPUT} differs from {EMBEDDINGS}, although tie_word_embeddings makes them one.")
    shapes = {name: tensor.shape for name, tensor in found.items()}
    problems += shape_problems(shapes, hugging_face_shapes(weights_of(model)))
    problems += type_problems({name: tensor.dtype for name, tensor in found.items()})
    refuse_if_any(f"The tensors in {source.folder} do not fit its config.json:", problems)
    return found


def _output_is_a_copy(source: Safetensors) -> bool:
    return source.tensors[OUTPUT] == source.tensors[EMBEDDINGS] and all(
        np.array_equal(data, source.read(EMBEDDINGS, rows)) for _, rows, data in source.blocks_of(OUTPUT)
    )
