"""Helpers that several test modules share."""

import json
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil

from rl_train_slime.models.families import RECORDED_CONFIGS

CHECKOUT = Path(__file__).resolve().parents[2]
RL_TRAIN = [sys.executable, "-m", "rl_train_slime"]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GLM4 = RECORDED_CONFIGS["zai-org/GLM-4-9B-0414"]
QWEN3 = RECORDED_CONFIGS["Qwen/Qwen3-4B-Thinking-2507"]
QWEN3_MOE = RECORDED_CONFIGS["Qwen/Qwen3-30B-A3B"]
QWEN3_235B = QWEN3_MOE | {"num_hidden_layers": 94, "hidden_size": 4096, "num_attention_heads": 64}
QWEN3_235B |= {"intermediate_size": 12288, "moe_intermediate_size": 1536}
# The rest of GLM-4.5-Air's values are transformers' defaults.
GLM45_AIR = {
    "model_type": "glm4_moe",
    "num_hidden_layers": 46,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151552,
    "attention_bias": True,
    "rope_theta": 1000000,
}
SMALL_LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
BUNDLED = ["data.train=bundled:train", "data.eval=bundled:eval"]


def run(*command, timeout=900, **options):
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=timeout, **options)


def succeeded(result):
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result


def write_model(folder, config):
    """A model folder whose files are whole, though its one tensor is of no use."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text("{}")
    header = json.dumps({"w": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"data")
    return folder


def write_word_model(folder, context):
    """Like `write_model`, with a real tokenizer for which each word is one token."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    write_model(folder, SMALL_LLAMA | {"max_position_embeddings": context})
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_megatron_checkpoint(root, iteration="release"):
    folder = root / (iteration if iteration == "release" else f"iter_{iteration:07d}")
    (root / "rollout").mkdir(parents=True, exist_ok=True)
    folder.mkdir()
    for file in (folder / ".metadata", folder / "metadata.json", folder / "__0_0.distcp"):
        file.write_bytes(b"x.")
    with zipfile.ZipFile(root / f"rollout/global_dataset_state_dict_{iteration}.pt", "w") as position:
        position.writestr("data.pkl", "x")
    (root / "latest_checkpointed_iteration.txt").write_text(str(iteration))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def flags_of(argv):
    """Each flag's values. Fails on a repeated flag, of which slime would silently keep the last."""
    flags = {}
    for word in argv[2:]:
        if word.startswith("--"):
            assert word[2:] not in flags
            values = flags[word[2:]] = []
        else:
            values.append(word)
    return {name: " ".join(values) for name, values in flags.items()}


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return found


def still_running(processes):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if alive(process)]
