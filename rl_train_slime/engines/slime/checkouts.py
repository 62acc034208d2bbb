"""Where slime and Megatron-LM are. We never download or change them."""

import os
from pathlib import Path


def slime_home() -> Path:
    return Path(os.environ.get("SLIME_HOME") or "~/slime").expanduser().absolute()


def megatron_home() -> Path:
    return Path(os.environ.get("MEGATRON_HOME") or "~/Megatron-LM").expanduser().absolute()


def checkout_problems() -> list[str]:
    problems = []
    if not (slime_home() / "slime/utils/arguments.py").is_file() or not (slime_home() / "train.py").is_file():
        problems.append(
            f"slime is not at {slime_home()}. Use the slimerl/slime container, "
            "or set SLIME_HOME to a checkout of THUDM/slime v0.3.1."
        )
    layer = megatron_home() / "megatron/core/transformer/transformer_layer.py"
    if not layer.is_file() or not (megatron_home() / "megatron/training").is_dir():
        problems.append(
            f"Megatron-LM is not at {megatron_home()}. Use the slimerl/slime container, "
            "or set MEGATRON_HOME to a checkout of NVIDIA/Megatron-LM 1dcf0dafa884 with slime's patch."
        )
    elif b"post_self_attn_layernorm" not in layer.read_bytes():
        problems.append(
            f"Megatron-LM at {megatron_home()} lacks slime's patch. In that folder, run: "
            f"git apply {slime_home()}/docker/patch/latest/megatron.patch"
        )
    return problems
