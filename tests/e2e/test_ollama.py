"""Ollama itself, given nothing but our Modelfile. The tests start a server of their own."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener

import pytest
from hypothesis import given, settings

import hwqat
from chat_families import FAMILIES
from e2e.editing import edit
from e2e.tokenizer_kinds import CHATML, CLASSES, texts, with_tokenizer
from hwqat.data.default_system import with_default_system
from hwqat.data.templates import render
from hwqat.sources.source import ModelSource

SYSTEM, USER, ANSWER, FOLLOW_UP = (
    {"role": role, "content": text}
    for role, text in (
        ("system", "Mine."),
        ("user", "the 12 {{ cats"),
        ("assistant", "dogs"),
        ("user", "why?"),
    )
)
AWKWARD = 'Say "{{ .Prompt }}" \\n\n"""\nFROM /no/such/file\n\u00a0猫'
PLAIN = {
    name: one.replace("{% generation %}", "").replace("{% endgeneration %}", "")
    for name, one in FAMILIES.items()
}

ONE_TOKEN = {"num_predict": 1, "seed": 1}


class Ollama:
    def __init__(self, home):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.host = f"127.0.0.1:{free.getsockname()[1]}"
        own = {
            "OLLAMA_HOST": self.host,
            "HOME": str(home),
            "OLLAMA_MODELS": str(home),
            "OLLAMA_NO_CLOUD": "1",
        }
        self.environment = {"PATH": os.environ["PATH"]} | own

    def command(self, *arguments):
        options = {"env": self.environment, "stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        done = subprocess.run(["ollama", *map(str, arguments)], **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def ask(self, path, **request):
        body = json.dumps(request | {"stream": False}).encode() if request else None
        with build_opener(ProxyHandler({})).open(f"http://{self.host}/api/{path}", body) as answer:
            return json.load(answer)

    def create(self, source, folder):
        hwqat.export(source, "gguf", folder / "m.gguf")
        self.command("create", name := f"m{abs(hash(folder))}", "-f", folder / "Modelfile")
        return name

    def prompt(self, name, messages):
        return self.ask("chat", model=name, messages=messages, _debug_render_only=True)["_debug_info"][
            "rendered_template"
        ]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not shutil.which("ollama"):
        pytest.skip("Ollama is not on the PATH")
    own = Ollama(tmp_path_factory.mktemp("ollama"))
    with subprocess.Popen(
        ["ollama", "serve"], env=own.environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        while server.poll() is None:
            with suppress(URLError):
                own.ask("version")
                break
            time.sleep(0.05)
        yield own
        server.terminate()


@pytest.mark.runtimes
@pytest.mark.parametrize(
    "template", [CHATML, "{{ bos_token }}" + CHATML, *PLAIN.values()], ids=["chatml", "bos", *PLAIN]
)
def test_ollama_writes_a_chat_as_the_template_does(ollama, tmp_path, template, capsys):
    folder, _ = with_tokenizer(tmp_path / "source", "llama 3", template)
    name, tokenizer = ollama.create(folder, tmp_path), ModelSource(str(folder)).tokenizer
    chats = [[USER], [SYSTEM, USER], [USER, ANSWER, FOLLOW_UP], [SYSTEM, USER, ANSWER, FOLLOW_UP]]
    alike = [ollama.prompt(name, chat) == render(tokenizer, chat, True).removeprefix("<s>") for chat in chats]
    assert alike == [True, True, True, template != PLAIN["mistral"]]  # which moves the system message
    assert ("later turns" in capsys.readouterr().err) != all(alike)


@pytest.mark.runtimes
@pytest.mark.parametrize("system", ['Answer in "JSON".\nBe brief.', AWKWARD])
def test_a_default_system_message_reaches_both_runtimes_as_text(ollama, tmp_path, system, capsys):
    folder, _ = with_tokenizer(tmp_path / "source", "digits")
    tokenizer = ModelSource(str(folder)).tokenizer
    edit(folder / "tokenizer_config.json", chat_template=with_default_system(tokenizer, system).chat_template)
    name = ollama.create(folder, tmp_path)
    assert "llama.cpp writes a chat" not in capsys.readouterr().err
    assert ollama.prompt(name, [USER]) == render(tokenizer, [SYSTEM | {"content": system}, USER], True)
    assert ollama.prompt(name, [SYSTEM, USER]) == render(tokenizer, [SYSTEM, USER], True)


@pytest.mark.runtimes
@pytest.mark.parametrize("kind", CLASSES)
def test_ollama_reads_as_many_tokens_as_tokenizer_json_gives(ollama, tmp_path, kind):
    """Ollama tells only their number."""
    folder, published = with_tokenizer(tmp_path / "source", kind)
    name = ollama.create(folder, tmp_path)

    @settings(max_examples=15)
    @given(texts)
    def check(text):
        found = ollama.ask("chat", model=name, messages=[USER | {"content": text}], options=ONE_TOKEN)
        prompt = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
        assert found["prompt_eval_count"] == len(published.encode(prompt, add_special_tokens=False).ids)

    check()


@pytest.mark.runtimes
def test_ollama_run_gives_the_answer_that_was_learnt_and_stops(ollama, run, tmp_path):
    """The answer repeats itself, which Ollama's own penalty would spoil, and needs the system message."""
    rows = [{"prompt": f"the cat {n}", "response": "the cat the cat the cat sees"} for n in range(16)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = (
        "data.system=a dog",
        "train.steps=40",
        "optimizer.lr=1e-2",
        "train.save_every=0",
        "target=llama.cpp",
    )
    made = run("full", f"data.train={tmp_path / 'rows.jsonl'}", *options)
    ollama.command("create", "learnt", "-f", made.folder / "Modelfile")
    assert ollama.command("run", "learnt", "the cat 3").strip() == rows[0]["response"]
    assert ollama.command("show", "--system", "learnt").strip() == "a dog"


@pytest.mark.runtimes
def test_ollama_takes_the_sources_sampling(ollama, tmp_path):
    folder, _ = with_tokenizer(tmp_path / "source", "digits")
    sampling = {"temperature": 0.3, "top_k": 12, "top_p": 0.7}
    edit(
        folder / "generation_config.json",
        do_sample=True,
        max_new_tokens=9,
        stop_strings=["The end"],
        **sampling,
    )
    shown = ollama.ask("show", model=ollama.create(folder, tmp_path))["parameters"]
    found = {tuple(line.split(maxsplit=1)) for line in shown.splitlines()}
    others = {("repeat_penalty", "1"), ("num_predict", "9"), ("stop", '"The end"'), ("num_ctx", "256")}
    assert found >= {(key, str(value)) for key, value in sampling.items()} | others


def test_an_export_replaces_only_its_own_unedited_modelfile(assets, tmp_path, monkeypatch):
    monkeypatch.setattr("hwqat.targets.gguf.file.GgufFile.missing_runtime", lambda _: "Not now.")
    for name in "a.gguf", "b.gguf", "a.gguf":
        hwqat.export(assets.model, "gguf", tmp_path / name, overwrite=True)
    (tmp_path / "Modelfile").write_text(edited := (tmp_path / "Modelfile").read_text() + "PARAMETER seed 1\n")
    hwqat.export(assets.model, "gguf", tmp_path / "a.gguf", overwrite=True)
    assert sorted(path.name for path in tmp_path.glob("*Modelfile")) == [
        "Modelfile",
        "a.Modelfile",
        "b.Modelfile",
    ]
    assert (tmp_path / "Modelfile").read_text() == edited
    assert "FROM ./b.gguf\n" in (tmp_path / "b.Modelfile").read_text()
