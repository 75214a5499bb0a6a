"""Asks for trackers and Hub pushes in the ways that the Hugging Face libraries offer."""

import datasets
import huggingface_hub
import peft
import transformers

print(huggingface_hub.create_repo("me/model", exist_ok=True).repo_id)
huggingface_hub.upload_file(path_or_fileobj=b"x", path_in_repo="x", repo_id="me/model")
api = huggingface_hub.HfApi()
api.delete_repo("me/old")
api.upload_folder(folder_path="out", repo_id="me/model", run_as_future=True).result()
huggingface_hub.ModelCard("---\nlicense: mit\n---\n").push_to_hub("me/model")
rows = datasets.Dataset.from_dict({"input_ids": [[1, 2]] * 8, "labels": [[1, 2]] * 8})
rows.push_to_hub("me/rows")

config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, n_positions=4)
model = transformers.GPT2LMHeadModel(config)
model.push_to_hub("me/model")
model.save_pretrained("out", push_to_hub=True, repo_id="me/model")
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
model.push_to_hub("me/adapter")
arguments = transformers.TrainingArguments(
    "out", max_steps=2, save_steps=1, use_cpu=True, push_to_hub=True, report_to=["wandb", "mlflow", "trackio"]
)
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
trainer.train()
trainer.push_to_hub()
print("steps:", trainer.state.global_step)
