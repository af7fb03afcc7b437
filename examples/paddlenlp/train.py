"""PaddleNLP's stock Trainer, with a tiny random Llama and random text. It takes the Trainer's own arguments."""

import numpy as np
import paddle
from paddlenlp.trainer import PdArgumentParser, Trainer, TrainingArguments, set_seed
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM, LlamaForCausalLMPipe

WORDS, LENGTH = 64, 16


class Text(paddle.io.Dataset):
    def __len__(self):
        return 1024

    def __getitem__(self, index):
        tokens = np.random.default_rng(index).integers(WORDS, size=LENGTH + 1)
        return {"input_ids": tokens[:-1], "labels": tokens[1:]}


parser = PdArgumentParser(TrainingArguments)
parser.set_defaults(
    device=paddle.get_device().partition(":")[0],
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=1e-3,
    weight_decay=0.01,
    max_steps=100,
    logging_steps=1,
    disable_tqdm=True,
    report_to=["none"],
)
(args,) = parser.parse_args_into_dataclasses()
set_seed(args.seed)

dtype = "bfloat16" if args.bf16 and args.fp16_opt_level == "O2" else "float32"
config = LlamaConfig(
    vocab_size=WORDS,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=LENGTH,
    seq_length=LENGTH,
    use_cache=False,
    dtype=dtype,
    tensor_parallel_degree=args.tensor_parallel_degree,
    tensor_parallel_rank=args.tensor_parallel_rank,
)
kind = LlamaForCausalLMPipe if args.pipeline_parallel_degree > 1 else LlamaForCausalLM
trainer = Trainer(model=kind.from_config(config, dtype=dtype), args=args, train_dataset=Text())
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
