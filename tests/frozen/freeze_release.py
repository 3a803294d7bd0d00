"""Write what a release's users have: recipes' runs, a Trainer's checkpoint, and the public names.

python tests/frozen/freeze_release.py tests/frozen/releases/VERSION

Run it once, with that release installed. Each run is finished, and keeps the checkpoint of its second step.
"""

import hashlib
import inspect
import json
import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import hwqat
from hwqat import plugin, recipe
from hwqat.backend import hookspecs
from hwqat.cli.main import main
from hwqat.config.loading import fields
from hwqat.output.report import Report
from hwqat.testing import make_assets, make_model
from hwqat_conformance.processes import complete

COMMON = (
    "--device=cpu model=input dtype=fp32 data.train=text.txt data.eval=text.txt data.max_seq_len=16 "
    "data.max_eval_tokens=32 train.steps=4 train.save_every=2 optimizer.lr=0.003 report_samples=1 "
    "quant.calibration_tokens=256"
)
# Each recipe's own settings, and the formats that its model can be exported to.
RUNS = {
    "qat": ("data.train=self target=llama.cpp quant.size=24KB", ["float", "gguf"]),
    "qat-lora": ("target=mlx quant.group_size=32 lora.rank=2", ["float", "mlx"]),
}


def digest(export):
    """Return a hash of the names and bytes of an export's tensors."""
    if export.is_file():
        tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(export).tensors}
    else:
        stored = load_file(export / "model.safetensors")
        tensors = {name: tensor.flatten().view(torch.uint8).numpy() for name, tensor in stored.items()}
    return hashlib.sha256(
        b"".join(name.encode() + tensors[name].tobytes() for name in sorted(tensors))
    ).hexdigest()


def train_with_the_library(checkpoint=None):
    """Train in transformers' Trainer, save library/model, and return the losses."""
    model = AutoModelForCausalLM.from_pretrained("input", dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained("input")
    rows = tokenizer(Path("text.txt").read_text(), return_tensors="pt").input_ids[0].unfold(0, 16, 16)
    hwqat.prepare(model, scheme="q4_0")
    if not checkpoint:
        hwqat.calibrate(model, rows)
    arguments = TrainingArguments(
        "library", max_steps=4, save_steps=2, logging_steps=1, learning_rate=1e-3, use_cpu=True
    )
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    trainer.train(resume_from_checkpoint=checkpoint)
    hwqat.save(model, "library/model", tokenizer=tokenizer, overwrite=True)
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


def public_names():
    def parameters(function):
        return list(inspect.signature(function).parameters) if inspect.isfunction(function) else []

    def commands(words, command):
        yield words, [flag for option in command.params for flag in option.opts if flag.startswith("-")]
        for word, inner in getattr(command, "commands", {}).items():
            yield from commands(f"{words} {word}", inner)

    names = ((module, name) for module in (hwqat, plugin, recipe) for name in module.__all__)
    return {
        "names": {f"{module.__name__}:{name}": parameters(getattr(module, name)) for module, name in names},
        "hooks": {name: parameters(one) for name, one in vars(hookspecs).items() if name[:6] == "hwqat_"},
        "commands": dict(commands("hwqat", main)),
        "keys": {name: list(dict(fields(recipe.find_recipe(name).config))) for name in recipe.recipe_names()},
        "report": {"Report": list(dict(fields(Report)))},
    }


def freeze(scratch):
    Path("text.txt").write_text(Path(make_assets(scratch).text).read_text()[:1000])
    make_model(Path("input"), dtype=torch.bfloat16, hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    exports = {"library/model": ["float", "gguf"]} | {name: kinds for name, (_, kinds) in RUNS.items()}
    for name, (settings, exports[name]) in RUNS.items():
        complete(f"run {name} {COMMON} {settings} output_dir={name}".split())
        shutil.rmtree(f"{name}/checkpoints/step_4")
        for file in ".lock", "report.html":
            Path(name, file).unlink()
    losses = train_with_the_library()
    shutil.rmtree("library/checkpoint-4")
    Path("library/checkpoint-2/training_args.bin").unlink()
    digests = {}
    for name, kinds in exports.items():
        for kind in kinds:
            hwqat.export(name, kind, scratch / name / kind)
            digests[f"{name} {kind}"] = digest(scratch / name / kind)
    for path, found in ("exports", digests), ("library/losses", losses), ("public", public_names()):
        Path(f"{path}.json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    with TemporaryDirectory() as folder:
        freeze(Path(folder))
