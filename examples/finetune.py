"""A LoRA fine-tune of a tiny Llama, with a common mistake in it."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

config = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=4, num_attention_heads=4)
model = AutoModelForCausalLM.from_config(config)
model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
model.half()

text = list(b"Mixed precision keeps the weights in fp32 and does the arithmetic in fp16. " * 40)
rows = [{"input_ids": chunk, "labels": chunk} for chunk in torch.tensor(text).split(50)]

arguments = TrainingArguments(
    output_dir="checkpoints",
    learning_rate=2e-4,
    fp16=True,
)
Trainer(model=model, args=arguments, train_dataset=rows).train()
