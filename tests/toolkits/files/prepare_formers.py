"""Writes a tiny Llama with its tokenizer, some dialogues, and the config with which PaddleFormers tunes it on them."""

import json
import random
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

random.seed(0)
words = ["<unk>", "<s>", "</s>", *(f"w{number}" for number in range(61))]
Path("llama").mkdir(exist_ok=True)
tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>"))
tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer.save("llama/tokenizer.json")
special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
Path("llama/tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **special}))
model = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": len(words),
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "tie_word_embeddings": False,
}
Path("llama/config.json").write_text(json.dumps(model))


def sentence():
    return " ".join(random.choices(words[3:], k=random.randint(3, 8)))


dialogues = [{"src": [sentence()], "tgt": [sentence()]} for _ in range(64)]
Path("dialogues.jsonl").write_text("".join(json.dumps(each) + "\n" for each in dialogues))
config = {
    "model_name_or_path": "llama",
    "continue_training": False,
    "stage": "SFT",
    "fine_tuning": "full",
    **{f"{split}_dataset_type": "erniekit" for split in ("train", "eval")},
    **{f"{split}_dataset_path": "dialogues.jsonl" for split in ("train", "eval")},
    **{f"{split}_dataset_prob": "1.0" for split in ("train", "eval")},
    "template_backend": "custom",
    "template": "default",
    "max_seq_len": 32,
    "do_train": True,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
    "max_steps": 20,
    "learning_rate": 0.001,
    "logging_steps": 1,
    "output_dir": "checkpoints",
    "disable_tqdm": True,
}
Path("sft.yaml").write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in config.items()))
