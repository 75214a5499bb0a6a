"""The models and batches that a recipe gives, in this process so that transformers is imported once."""

import json
import math

import pytest
import torch

from ampdoctor.model.plan import PLAN_VARIABLE
from ampdoctor.model.recipe import Row, Training
from ampdoctor.probe.targets import recipe_batches, recipe_model
from ampdoctor.runner.targets.recipes import read_recipe


@pytest.fixture
def prepared(models, recipe_job, tmp_path, monkeypatch):
    (tmp_path / "events").mkdir()
    monkeypatch.setenv(PLAN_VARIABLE, json.dumps({"scratch": str(tmp_path)}))

    def prepare(model, keys="", rows=()):
        job = recipe_job(f"model_name_or_path: {models / model}\n{keys}")
        training = Training(recipe=read_recipe(job), rows=rows, options=job.recipe)
        loaded = recipe_model.load(training)
        examples = recipe_batches.examples(training, loaded, at_least=2)
        return loaded, recipe_batches.padded(examples[:2], pad_id=loaded.pad_id)

    return prepare


@pytest.mark.parametrize(
    ("model", "keys", "rows", "loaded_as", "outputs"),
    [
        ("llama", "dtype: float32", (), "LlamaForCausalLM", 260),
        ("t5", "use_peft: true\nlora_task_type: CAUSAL_LM", (), "PeftModelForSeq2SeqLM", 260),
        ("bert", "", (), "BertForSequenceClassification", 2),
        ("bert", "", (Row(text="a", label=0), Row(text="bc", label=2)), "BertForSequenceClassification", 3),
        ("bert", "", (Row(text="a", label=0.5),), "BertForSequenceClassification", 1),
        ("llama", "dtype: float32\nnum_labels: 4", (), "LlamaForSequenceClassification", 4),
    ],
)
def test_each_kind_of_model_gets_batches_that_train_it(prepared, model, keys, rows, loaded_as, outputs):
    loaded, batch = prepared(model, keys, rows)
    result = loaded.model(**batch)
    result.loss.backward()
    assert (type(loaded.model).__name__, result.logits.shape[-1]) == (loaded_as, outputs)
    assert 0 < result.loss.item() < 2 * math.log(260)
    assert any(each.grad is not None and each.grad.any() for each in loaded.model.parameters())


def test_only_the_answer_is_learnt_and_a_chat_takes_the_models_template(prepared):
    loaded, batch = prepared("llama", rows=(Row(text="q", answer="a"), Row(messages=(("user", "hello"),))))
    assert [loaded.tokenizer.decode(row[row >= 0]) for row in batch["labels"]] == ["a</s>", "<user>hello"]
    assert batch["attention_mask"].sum(1).tolist() == [4, 11]


@pytest.mark.parametrize(("precision", "adapters"), [("fp16", torch.float32), ("bf16", torch.bfloat16)])
def test_qlora_has_the_dtypes_that_trl_gives_it(prepared, precision, adapters):
    loaded, _ = prepared("llama", f"load_in_4bit: true\nuse_peft: true\n{precision}: true")
    assert {each.dtype for each in loaded.model.parameters() if each.requires_grad} == {adapters}
    assert {each.compute_dtype for each in loaded.model.modules() if hasattr(each, "quant_state")} == {torch.float16}
