"""The rules of the layout, which docs/architecture.md explains."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from hwqat.models.structure import ModelStructure
from hwqat.sources.source import ModelSource
from hwqat.testing import make_model

ROOT = Path(__file__).parents[2]
FLAGS = {"weight_bits", "codes", "scales", "symmetric", "activations", "is_fp4"}


def test_imports_point_down_and_recipes_and_backends_use_only_their_public_api():
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def branches_on_flags(source):
    """The lines whose condition reads a flag of something that is called a scheme."""
    conditions = []
    for node in ast.walk(ast.parse(source)):
        conditions += [getattr(node, name) for name in ("test", "subject") if hasattr(node, name)]
        conditions += getattr(node, "ifs", []) + [node] * isinstance(node, ast.BoolOp | ast.Compare)
    return {
        node.lineno
        for condition in conditions
        for node in ast.walk(condition)
        if isinstance(node, ast.Attribute)
        and node.attr in FLAGS
        and "scheme" in ast.unparse(node.value).lower()
    }


def test_only_grids_branch_on_a_schemes_flags():
    assert branches_on_flags("a = 1\nb = 2 if layer.scheme.codes == 'int' else 3") == {2}
    files = [
        path
        for path in (*ROOT.glob("hwqat/**/*.py"), *ROOT.glob("recipes/**/*.py"))
        if "grids" not in path.parts
    ]
    assert len(files) > 100
    assert not {path.name: lines for path in files if (lines := branches_on_flags(path.read_text()))}


def test_the_structure_of_a_mixture_of_experts(tmp_path):
    structure = ModelSource(make_model(tmp_path, "mixtral", num_local_experts=4)).structure
    assert structure.blocks == ("model.layers.0", "model.layers.1")
    assert structure.experts[:2] == tuple(
        f"model.layers.0.mlp.experts.{part}_proj" for part in ("gate_up", "down")
    )
    assert structure.routers == ("model.layers.0.mlp.gate", "model.layers.1.mlp.gate")
    assert structure.ties == {"lm_head.weight": "model.embed_tokens.weight"}
    assert (len(structure.linear), structure.towers) == (8, ())
    assert structure.parameters == AutoModelForCausalLM.from_pretrained(tmp_path).num_parameters()


@pytest.mark.parametrize(
    ("family", "kind", "stack", "towers"),
    [
        ("mamba", AutoModelForCausalLM, "backbone.layers", ()),  # its convolutions are 3-D too
        ("gpt2", AutoModelForCausalLM, "transformer.h", ()),
        (
            "llava",
            AutoModelForImageTextToText,
            "model.language_model.layers",
            ("model.vision_tower", "model.multi_modal_projector"),
        ),
    ],
)
def test_blocks_are_the_language_models_own(family, kind, stack, towers):
    import torch

    config = AutoConfig.for_model(family)
    config.get_text_config().num_hidden_layers = 1  # so that a tower's list is the largest
    with torch.device("meta"):
        structure = ModelStructure.of(kind.from_config(config))
    assert (structure.blocks, structure.towers, structure.experts) == ((f"{stack}.0",), towers, ())
