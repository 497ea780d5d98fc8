"""Builds data/toy: a random two-layer Llama with a vocabulary of 16 words, and prompts for it."""

import random
import tempfile
from pathlib import Path

TARGET = Path(__file__).parent / "data" / "toy"
SPECIAL = {"pad_token": "<pad>", "eos_token": "<end>", "unk_token": "<unknown>"}
WORDS = ["yes", "no", "maybe", "is", "the", "link", "port", "node", "up", "down", "fast", "slow", "answer"]
CHAT_TEMPLATE = "{% for m in messages %}{{ m.content }} {% endfor %}{% if add_generation_prompt %}answer{% endif %}"


def write_model(folder: Path) -> None:
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    vocabulary = {word: index for index, word in enumerate([*SPECIAL.values(), *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token=SPECIAL["unk_token"]))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template=CHAT_TEMPLATE, **SPECIAL)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=64,
        bos_token_id=None,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    LlamaForCausalLM(config).save_pretrained(folder)


def write_prompts(path: Path, count: int) -> None:
    import pyarrow
    import pyarrow.parquet

    draw = random.Random(count).choice
    questions = [
        f"is the {draw(['link', 'port', 'node'])} {draw(['up', 'down', 'fast', 'slow'])}" for _ in range(count)
    ]
    rows = [
        {
            "data_source": "toy",
            "prompt": [{"role": "user", "content": question}],
            "reward_model": {"ground_truth": "yes"},
            "extra_info": {"index": index},
        }
        for index, question in enumerate(questions)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def main() -> None:
    if TARGET.exists():
        return
    print(f"Building the toy model and its prompts in {TARGET}", flush=True)
    TARGET.parent.mkdir(exist_ok=True)
    # Built aside and renamed, so that a cancelled or concurrent job never sees half of it.
    with tempfile.TemporaryDirectory(dir=TARGET.parent) as aside:
        draft = Path(aside) / "toy"
        write_model(draft / "model")
        write_prompts(draft / "train.parquet", 256)
        write_prompts(draft / "test.parquet", 8)
        try:
            draft.rename(TARGET)
        except OSError:
            if not TARGET.exists():
                raise


if __name__ == "__main__":
    main()
