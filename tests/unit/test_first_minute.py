"""What a new user types first: the usual names, a value under the wrong key, and the help."""

import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

import hwqat
from hwqat.cli.main import main
from hwqat.config.loading import load_config
from hwqat.config.runtime_names import USUAL_NAMES
from hwqat.recipe import find_recipe
from hwqat.targets.registry import RUNTIMES, format_named

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from hwqat.cli.main import main
for line in "recipes list", "recipes show qat", "run qat --help", "run qat quant.schem=w4a8", "run qta":
    main(line.split(), standalone_mode=False)
"""


def config(*overrides):
    return load_config(find_recipe("qat").config, {}, overrides)


def test_recipes_their_keys_and_a_mistyped_key_need_no_torch():
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH], capture_output=True, text=True, check=True)
    assert "quant.scheme=w4a8" in done.stdout
    assert "`hwqat recipes show qat`" in done.stdout
    assert "Did you mean quant.scheme?\n" in done.stderr


@pytest.mark.parametrize(
    ("names", "target", "form"),
    [
        ("GGUF gguf Llama.cpp llama-cpp llama_cpp Ollama", "llama.cpp", "gguf"),
        ("vLLM VLLM", "vllm", "vllm"),
        ("MLX mlx_lm", "mlx", "mlx"),
        ("ExecuTorch pte", "executorch", "executorch"),
    ],
)
def test_a_runtimes_usual_names_work_as_a_target_and_as_a_format(names, target, form):
    assert {config(f"target={name}").target for name in names.split()} == {target}
    assert set(map(format_named, names.split())) == {form}


def test_every_runtime_has_its_names():
    assert USUAL_NAMES.keys() == {"transformers", *RUNTIMES}


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("quant.size=3.5bpw", "set quant.bits=3.5."),
        ("quant.size=4bit", "set quant.bits=4."),
        ("quant.size=Q4_K_M", "set quant.scheme=q4_k_m."),
        ("quant.size=90", "as in 90MB or 90GB."),
        ("max_memory=16", "as in 16MB or 16GB."),
        ("quant.bits=90MB", "set quant.size=90MB."),
        ("quant.scheme=gguf", "set target=llama.cpp."),
        ("quant.scheme=iq4_x", "Did you mean iq4_xs?"),
        ("target=q4_k_m", "set quant.scheme=q4_k_m."),
    ],
)
def test_a_stray_value_names_its_key_or_its_unit(override, words):
    with pytest.raises(hwqat.UserError) as refused:
        config(override)
    assert str(refused.value).endswith(words)


def test_windows_gets_one_line_that_points_to_wsl(monkeypatch):
    monkeypatch.delattr(signal, "SIGHUP")
    result = CliRunner().invoke(main, ["run", "qat"])
    assert (result.exit_code, result.stderr.count("\n"), "WSL" in result.stderr) == (2, 1, True)
    with pytest.raises(hwqat.UserError, match="WSL"):
        hwqat.run("qat")
