"""Answers from a tiny model that transformers really runs."""

import json
from pathlib import Path

import pytest
from evaluating import REWARD, evaluated, write_words
from support import SMALL_LLAMA, read_jsonl, write_megatron_checkpoint

from rl_train_slime.errors import UserError

TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}<think>"


@pytest.fixture
def model():
    import tokenizers
    import torch
    import transformers

    words = ["<end>", "?", "<think>", "Say", *(f"w{n}." for n in range(60))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE)
    tokenizer.save_pretrained("base")
    torch.manual_seed(0)
    sizes = {"vocab_size": len(words), "eos_token_id": 0, "max_position_embeddings": 32, "initializer_range": 0.3}
    made = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**SMALL_LLAMA | sizes))
    made.save_pretrained("base")
    return made


def responses(name, out, **options):
    evaluated("words.jsonl", out=out, model=name, reward=REWARD, **{"max_tokens": 6} | options)
    return {(row["task_id"], row["sample"]): row["response"] for row in read_jsonl(f"{out}/answers.jsonl")}


def test_batches_seeds_and_the_context(model):
    with Path(write_words()).open("a") as file:
        for name, length in (("longer", 9), ("too long", 30)):
            file.write(json.dumps({"id": name, "prompt": "Say " * length, "label": "x"}) + "\n")
    greedy = responses("base", "batched")
    assert greedy == responses("base", "singly", concurrency=1)
    assert all(text.startswith("<think>") for text in greedy.values())
    summary = json.loads(Path("batched/summary.json").read_text())
    assert (summary["missing_problems"], summary["unanswered"]) == (["too long"], 1)
    assert summary["truncated"] == sum(len(text.split()) == 6 for text in greedy.values()) > 0
    drawn = responses("base", "drawn", answers=3)
    assert len(set(drawn.values())) > len(greedy)
    assert drawn == responses("base", "same", answers=3) != responses("base", "other", answers=3, seed=1)


def test_a_runs_adapter_answers_as_its_merged_model(model):
    import peft

    write_words()
    before = responses("base", "before")
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    adapted.peft_config["default"].base_model_name_or_path = str(Path("base").absolute())
    adapted.save_pretrained("run/model")
    Path("run/checkpoints").mkdir()
    after = responses("run", "after")
    adapted.merge_and_unload().save_pretrained("base")
    assert before != after == responses("base", "merged")
    with pytest.raises(UserError, match="The model's files differ"):
        responses("base", "before")


def test_what_cannot_be_loaded_has_a_remedy(model):
    write_words()
    write_megatron_checkpoint(Path("slime-run/checkpoints"), 3)
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text('{"base_model_name_or_path": "/gone/model"}')
    Path("base/chat_template.jinja").unlink()
    remedies = {"slime-run": "rl-train export --input-dir slime-run", "adapter": "--origin-hf-dir", "base": "--samples"}
    for name, remedy in remedies.items():
        with pytest.raises(UserError, match=remedy):
            responses(name, "out")
