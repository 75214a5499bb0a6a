import multiprocessing
import os
from pathlib import Path

os.environ["HF_HOME"] = os.path.abspath("../elsewhere/hf")

from huggingface_hub import HfApi, hf_hub_download, snapshot_download

os.makedirs("models")
Path("models/mine.pt").write_text("a checkpoint beside the cache")
worker = multiprocessing.get_context("fork").Process(target=hf_hub_download, args=("org/tiny", "config.json"))
worker.start()
worker.join()
print(Path(hf_hub_download("org/tiny", "config.json", local_files_only=True)).read_text())
HfApi().resolve_revision("org/tiny", cache_dir="models")
print(Path(snapshot_download("org/tiny", cache_dir="models"), "config.json").read_text())
print(Path(hf_hub_download("org/tiny", "config.json", local_dir="copy")).read_text())
