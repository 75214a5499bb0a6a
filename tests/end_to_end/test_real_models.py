from pathlib import Path

import pytest

pytestmark = pytest.mark.real_models

FULL_FINE_TUNE = """
    import sys

    import torch
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

    name, dtype = sys.argv[1], getattr(torch, sys.argv[2])
    torch.manual_seed(0)
    loader = AutoModelForSeq2SeqLM if "t5" in name else AutoModelForCausalLM
    model = loader.from_pretrained(name, dtype=torch.float32).cuda().train()
    text = (
        "The harbour froze early that year, and the ferry stayed at its berth until March. Supplies came by sledge "
        "across the ice, twice a week when the weather held. The school closed in January, because the teacher lived "
        "on the mainland, and the children were put to mending nets. By spring every family owed money to the shop."
    )
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    scaler = torch.amp.GradScaler(enabled=dtype == torch.float16)
    while True:
        with torch.autocast("cuda", dtype=dtype):
            loss = model(input_ids=ids, labels=ids).loss
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
"""


@pytest.fixture
def checked(project, check_json):
    def run(model, dtype, *options):
        code, report = check_json(project(FULL_FINE_TUNE), "--emulate", "a100", *options, "--", model, dtype)
        problems = [finding for finding in report["findings"] if finding["severity"] != "note"]
        figures = {name: report["run"][name] for name in ("gradient_error", "largest_fp16")}
        print(model, dtype, figures, [(each["message"], each["evidence"], each["fixes"][0]) for each in problems])
        return code, problems

    return run


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("model", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_healthy_models_pass_with_no_warning(checked, model, dtype):
    assert checked(model, dtype) == (0, [])


def test_flan_t5_overflows_in_fp16(checked):
    code, (finding,) = checked("google/flan-t5-small", "float16")
    assert (code, finding["rule"], finding["fixes"][0]["status"]) == (1, "fp16-forward-overflow", "verified")
    assert "DenseReluDense.wo" in finding["message"]


def test_pythia_drifts_in_bf16_and_two_kinds_of_module_are_to_blame(checked):
    code, (finding,) = checked("EleutherAI/pythia-70m", "bfloat16", "--diff")
    fix = finding["fixes"][0]
    assert (code, finding["rule"], fix["status"]) == (0, "precision-drift", "verified")
    assert "`attention`" in fix["title"] and "`lm_head`" in fix["title"]


def test_a_recipe_for_pythia_in_fp16_is_mended(project, check_json):
    recipe = project("model_name_or_path: EleutherAI/pythia-70m\ndtype: float16\nfp16: true\n", "recipe.yaml")
    code, report = check_json(recipe, "--fix")
    finding = report["findings"][0]
    assert (code, finding["rule"], finding["locations"][0]["line"]) == (0, "fp16-params-with-scaler", 2)
    assert "dtype: float32" in Path(recipe).read_text()
