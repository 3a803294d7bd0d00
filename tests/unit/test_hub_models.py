"""Hub names, through the hub's real client and a transport that stands in for its server."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import httpx2
import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils import _http
from transformers import AutoModelForCausalLM

import hwqat
from hwqat.sources.source import ModelSource
from unit.test_model_files import pickled, shards, strays

OLD, NEW = "a" * 40, "b" * 40


class Hub:
    """Every repository has the same commits."""

    def __init__(self, folders):
        self.folders = {commit: Path(folder) for commit, folder in folders.items()}
        self.refs = {"main": OLD, "1.0": NEW}
        self.lookups = []
        self.is_gated = False

    def __call__(self, request):
        form = r"(/api/models)?/(\w+/\w+)(?:/(revision|resolve|tree)/([^/]+)/?(.*))?"
        is_api, name, action, ref, file = re.fullmatch(form, request.url.path).groups()
        if name != "owner/model":
            return httpx2.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        if (ref := ref or "main") in self.refs:
            self.lookups.append(ref)
        if (commit := self.refs.get(ref, ref)) not in self.folders:
            return httpx2.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        if not is_api and self.is_gated:
            return httpx2.Response(403, headers={"X-Error-Code": "GatedRepo"})
        files = {path.name: path.read_bytes() for path in self.folders[commit].iterdir()}
        tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if action == "tree":  # as a mirror answers, which serves files and lists none
            return httpx2.Response(404)
        if is_api:
            return httpx2.Response(200, json={"id": name, "sha": commit})
        if file not in files:
            return httpx2.Response(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return httpx2.Response(
            200, headers={"X-Repo-Commit": commit, "ETag": tags[file]}, content=files[file]
        )


@pytest.fixture
def hub(assets, tmp_path, monkeypatch):
    hub, factory = Hub({OLD: assets.model, NEW: assets.teacher}), _http._GLOBAL_CLIENT_FACTORY
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hooks = {"request": [_http.hf_request_event_hook]}  # which honours the offline mode
    huggingface_hub.set_client_factory(
        lambda: httpx2.Client(transport=httpx2.MockTransport(hub), event_hooks=hooks)
    )
    yield hub
    huggingface_hub.set_client_factory(factory)


def test_a_run_asks_the_hub_once_what_main_is(hub, run):
    finished = run("distill", "model=owner/model", "teacher=owner/model", "train.steps=1")
    assert hub.lookups == ["main"]
    assert "owner/model at aaaaaaa" in finished.report.plan.decisions["model"]


def test_revision_picks_the_commit_and_the_adapter_keeps_it(hub, run):
    finished = run("lora", "model=owner/model", "revision=1.0", "train.steps=1")
    assert json.loads((finished.folder / "model/config.json").read_text())["hidden_size"] == 128
    hub.refs["1.0"] = OLD
    assert ModelSource(str(finished.folder / "adapter")).config.hidden_size == 128


def test_a_folder_named_like_the_owner_does_not_hide_the_hub_model(hub, tmp_path, monkeypatch):
    (tmp_path / "owner").mkdir()
    monkeypatch.chdir(tmp_path)
    assert ModelSource("owner/model").config.hidden_size == 64


def test_each_way_of_not_getting_a_model_has_its_remedy(hub, assets, monkeypatch):
    def refused(message, name="owner/model", revision=None):
        with pytest.raises(hwqat.UserError, match=message):
            ModelSource(name, revision=revision)

    refused("it is no folder, and the hub has no such model", "owner/other")
    refused("no such revision", revision="v9")
    refused("only a hub model has a revision", assets.model, "main")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    refused("unset HF_HUB_OFFLINE")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hub.is_gated = True
    refused(r"gated.*huggingface.co/owner/model.*hf auth login")


def test_a_cached_model_opens_offline(hub, monkeypatch):
    online = ModelSource("owner/model")
    expected = online.fingerprint(), len(online.tokenizer)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    offline = ModelSource("owner/model")
    assert (offline.fingerprint(), len(offline.tokenizer)) == expected


@pytest.mark.parametrize("change", [strays, shards, pickled])
def test_a_download_takes_all_the_weights_and_no_variant_of_them(hub, assets, tmp_path, change):
    hub.folders[OLD] = shutil.copytree(assets.model, tmp_path / "remote")
    change(hub.folders[OLD])
    weights = ModelSource("owner/model").float_weights()
    expected = AutoModelForCausalLM.from_pretrained(assets.model).state_dict()
    assert all(torch.equal(weights.load(key), value) for key, value in expected.items())
    cached = {path.name for path in (tmp_path / "cache").glob("*/snapshots/*/*")}
    assert "config.json" in cached
    assert not cached & {"model_old.safetensors", "model.fp16.safetensors"}


def test_weights_that_are_not_cached_blame_the_connection(hub, monkeypatch):
    source = ModelSource("owner/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(hwqat.UserError, match="hub cannot be reached"):
        source.float_weights()
