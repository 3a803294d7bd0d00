"""Write what a release's users have: three runs, their exports' digests, and a scaffolded backend.

python tests/frozen/freeze_release.py tests/frozen/releases/VERSION

Run it once, with that release installed. Each run is finished, and keeps the checkpoint of its second step.
"""

import hashlib
import json
import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import torch
from safetensors.torch import load_file

from hwqat.testing import make_assets, make_model
from hwqat_conformance.processes import complete

COMMON = (
    "--device=cpu model=input dtype=fp32 data.train=text.txt data.eval=text.txt data.max_seq_len=16 "
    "data.max_eval_tokens=32 train.steps=4 train.save_every=2 optimizer.lr=0.003 report_samples=1"
)
# Each recipe's own settings, and the formats that its model can be exported to.
RUNS = {
    "qat": ("data.train=self quant.calibration_tokens=256", ["float", "torchao"]),
    "qat-lora": ("quant.scheme=q4_0 lora.rank=2 quant.calibration_tokens=256", ["float", "torchao", "gguf"]),
    "full": ("optimizer.name=adamw-8bit", ["float", "gguf"]),
}


def digest(export):
    """Of the names and bytes of an export's tensors."""
    if export.is_file():
        tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(export).tensors}
    else:
        stored = load_file(export / "model.safetensors")
        tensors = {name: tensor.flatten().view(torch.uint8).numpy() for name, tensor in stored.items()}
    return hashlib.sha256(
        b"".join(name.encode() + tensors[name].tobytes() for name in sorted(tensors))
    ).hexdigest()


def freeze(scratch):
    Path("text.txt").write_text(Path(make_assets(scratch).text).read_text()[:1000])
    make_model(Path("input"), dtype=torch.bfloat16, hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    digests = {}
    for recipe, (settings, formats) in RUNS.items():
        complete(f"run {recipe} {COMMON} {settings} output_dir={recipe}".split())
        shutil.rmtree(f"{recipe}/checkpoints/step_4")
        for name in ".lock", "report.html":
            Path(recipe, name).unlink()
        for kind in formats:
            complete(["export", recipe, f"--format={kind}", f"--output={scratch / recipe / kind}"])
            digests[f"{recipe} {kind}"] = digest(scratch / recipe / kind)
    Path("exports.json").write_text(json.dumps(digests, indent=2) + "\n")
    complete(["backends", "new", "pinned", "--dir=backend"])


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    os.environ["CXX"] = "none"
    with TemporaryDirectory() as folder:
        freeze(Path(folder))
