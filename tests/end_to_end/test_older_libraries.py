from pathlib import Path

import pytest

OLD = Path(__file__).parents[2] / ".venv-old"
LORA_WITH_CHECKPOINTING = """
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.arange(300, 620).view(-1, 8)]
    arguments = TrainingArguments("out", per_device_train_batch_size=1, gradient_checkpointing=True)
    Trainer(model=model, args=arguments, train_dataset=rows).train()
"""


@pytest.mark.skipif(not OLD.is_dir(), reason="`make test` builds this environment")
def test_an_environment_without_ampdoctor(project, check_json):
    code, report = check_json(project(LORA_WITH_CHECKPOINTING), "--python", OLD, "--device", "cpu")
    (finding,) = report["findings"]
    assert (code, report["run"]["versions"]["transformers"]) == (1, "4.46.3")
    assert "element 0 of tensors does not require grad" in report["run"]["crash"]["message"]
    assert (finding["rule"], finding["fixes"][0]["status"]) == ("checkpointing-blocks-grads", "verified")
