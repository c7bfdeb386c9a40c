"""Revisions and outages, between the hub's real client and a hub on loopback."""

import math
import shutil
import time
from pathlib import Path

import huggingface_hub
import pytest
import sentencepiece

from actors import Engine
from actors.config import EngineConfig
from actors.models.errors import ModelError
from actors.models.locating import open_checkpoint
from actors.serve.fetching import with_model_fetched
from tests.model.checkpoints import reference_greedy, tiny_llama
from tests.model.hub_server import MODEL, HubServer


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [tiny_llama(tmp_path_factory.mktemp("weights"), seed=seed) for seed in range(2)]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server, constants = HubServer(), huggingface_hub.constants
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # Between tries, also the client's own.
    yield server
    server.close()


def test_an_engine_serves_the_revision_that_it_is_given(hub, folders):
    hub.push(folders[0], "v1")
    hub.push(folders[1], "main")
    for revision, folder in zip(("v1", None), folders, strict=True):
        with Engine(MODEL, revision=revision) as engine:
            reply = engine.generate([5, 6, 7], max_tokens=6, temperature=0, ignore_eos=True)
        assert reply.choices[0].token_ids == reference_greedy(folder, [5, 6, 7], 6)


def test_only_a_branch_or_a_tag_asks_the_hub_about_a_cached_model(hub, folders):
    old = hub.push(folders[0], "main")
    open_checkpoint(MODEL)
    new = hub.push(folders[1], "main")
    hub.asked.clear()
    assert [open_checkpoint(MODEL, revision).path.name for revision in (None, old)] == [old, old]
    assert hub.asked == []
    assert open_checkpoint(MODEL, "main").path.name == new
    hub.failures += [503] * 3
    assert open_checkpoint(MODEL, "main").path.name == new


@pytest.mark.parametrize("status", [503, 429, None])
@pytest.mark.parametrize("begun", [False, True], ids=["nothing cached", "no weights cached"])
def test_an_outage_is_waited_out(hub, folders, status, begun):
    commit = hub.push(folders[0], "main")
    if begun:
        cache = Path(huggingface_hub.constants.HF_HUB_CACHE, "models--owner--model")
        shutil.copytree(
            folders[0], cache / "snapshots" / commit, ignore=shutil.ignore_patterns("*.safetensors")
        )
        (cache / "refs").mkdir()
        (cache / "refs" / "main").write_text(commit)
    hub.failures += [status] * 20
    with pytest.raises(ModelError, match=MODEL):
        open_checkpoint(MODEL)
    assert open_checkpoint(MODEL, patience_s=math.inf).weight_files[0].is_file()


async def test_a_node_takes_the_clusters_commit_unless_none_was_asked_for_and_it_has_another(hub, folders):
    async def commit_used(commit, required):
        config = await with_model_fetched(EngineConfig(model=MODEL, revision=commit), required, weights=True)
        return open_checkpoint(config.model, config.revision).path.name

    old = hub.push(folders[0], "main")
    open_checkpoint(MODEL)
    new = hub.push(folders[1], "main")
    hub.asked.clear()
    assert (await commit_used(new, required=False), hub.asked) == (old, [])
    assert await commit_used(new, required=True) == new
    assert await commit_used(new, required=False) == new


def test_what_no_waiting_would_mend_is_refused_at_once(hub, folders, monkeypatch):
    hub.push(folders[0], "main")
    with pytest.raises(ModelError, match="has no commit, tag or branch 'v2'"):
        open_checkpoint(MODEL, "v2", patience_s=math.inf)
    with pytest.raises(ModelError, match="revision is for a model on the hub"):
        open_checkpoint(str(folders[0]), "main")
    hub.failures.append(403)
    with pytest.raises(ModelError, match="could not be fetched"):
        open_checkpoint(MODEL, patience_s=math.inf)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="not in the local cache"):
        open_checkpoint(MODEL, patience_s=math.inf)


@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json"])
def test_a_small_file_that_the_cache_lacks_is_fetched_for_the_same_commit(hub, folders, name, caplog):
    commit = hub.push(folders[0], "main")
    huggingface_hub.snapshot_download(MODEL, ignore_patterns=[name])
    hub.push(folders[1], "main")
    hub.failures += [503] * 100
    assert open_checkpoint(MODEL).path.name == commit and "may not be all" in caplog.text
    hub.failures.clear()
    path = open_checkpoint(MODEL).path
    assert (path.name, (path / name).read_bytes()) == (commit, (folders[0] / name).read_bytes())


def test_the_hub_is_not_asked_again_for_a_file_that_it_lacks(hub, folders, tmp_path):
    hub.push(shutil.copytree(folders[0], tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja")), "main")
    open_checkpoint(MODEL)
    hub.asked.clear()
    open_checkpoint(MODEL)
    assert hub.asked == []


def test_a_checkpoint_with_only_a_sentencepiece_model_is_served(folders, tmp_path):
    folder = shutil.copytree(folders[0], tmp_path / "old", ignore=shutil.ignore_patterns("tok*", "*.jinja"))
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the cat sat on the mat {}"]),
            model_writer=file,
            model_type="bpe",
            vocab_size=24,
            minloglevel=2,
        )
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    own = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    settings = {
        "chat_template": "{{ who }} {{ messages[0].content }}",
        "chat_template_kwargs": {"who": "the"},
    }
    with Engine(folder, **settings) as engine:
        messages = [{"role": "user", "content": "cat sat"}]
        assert engine.tokenize(messages) == own.encode("the cat sat")
        assert engine.chat(messages, max_tokens=2, ignore_eos=True).usage.completion_tokens == 2
        assert engine.chat(messages, max_tokens=20, guided_regex="the [cm]at").text in ("the cat", "the mat")
