"""Changing a saved model's files, as other tools and users do."""

import json
from pathlib import Path

from safetensors.torch import load_file, save_file


def read(file):
    return json.loads(Path(file).read_text())


def edit(file, **entries):
    Path(file).write_text(json.dumps(read(file) | entries))


def rename_tensors(folder, rename):
    path = Path(folder, "model.safetensors")
    save_file({rename(key): x.clone() for key, x in load_file(path).items()}, path, {"format": "pt"})
