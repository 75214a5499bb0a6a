import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM, HfArgumentParser, Trainer, TrainingArguments

with tempfile.TemporaryDirectory() as folder:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=64, **sizes)).save_pretrained(folder)
    (arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
    model = GPTNeoXForCausalLM.from_pretrained(folder)

model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.1))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(0, 64, (256, 12))]
Trainer(model=model, args=arguments, train_dataset=rows).train()
