import json
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest

from ampdoctor.model.job import Job
from ampdoctor.model.recipe import RecipeOptions


@dataclass
class Checked:
    code: int
    report: dict | None
    errors: str

    @property
    def changes(self):
        return "\n".join(self.report["run"]["changes"])


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def check():
    def run(*arguments):
        program = "from ampdoctor.cli.main import main; main()"
        done = subprocess.run(
            [sys.executable, "-c", program, "check", "--format", "json", *map(str, arguments)],
            env={**os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
        )
        return Checked(done.returncode, json.loads(done.stdout) if done.returncode != 2 else None, done.stderr)

    return run


@pytest.fixture
def recipe_job(tmp_path):
    """With no text, the job has only flags."""

    def make(text, *flags, name="r.yaml"):
        if text is None:
            return Job(target="m", arguments=flags, recipe=RecipeOptions(has_file=False))
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return Job(target=name, arguments=flags)

    return make


@pytest.fixture
def notebook_job(tmp_path):
    """The first cell is Markdown, so the given ones count from 2."""

    def make(*sources, name="n.ipynb"):
        cells = [{"cell_type": "markdown", "metadata": {}, "source": ["# Fine-tuning é"]}]
        for source in sources:
            text, *tags = source if isinstance(source, tuple) else (source,)
            cells.append({"cell_type": "code", "metadata": {"tags": tags}, "source": text.splitlines(keepends=True)})
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"cells": cells, "nbformat": 4}, indent=1))
        return Job(target=name)

    return make


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Tiny random checkpoints. `llama` is fp16, and the only one with a tokenizer."""
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("models")
    transformers.set_seed(0)
    sizes = {"vocab_size": 260, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).half().save_pretrained(folder / "llama")
    transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).save_pretrained(folder / "bert")
    t5 = transformers.T5Config(vocab_size=260, d_model=16, d_ff=16, d_kv=4, num_layers=1, decoder_start_token_id=0)
    transformers.T5ForConditionalGeneration(t5).save_pretrained(folder / "t5")

    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocabulary = {token: number for number, token in enumerate(["</s>", *sorted(byte_level.alphabet())])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = byte_level, tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    tokenizer.chat_template = "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}{% endfor %}"
    tokenizer.save_pretrained(folder / "llama")
    return folder
