from importlib.resources import files

import pytest
import yaml

from cluster.config import ClusterConfig, ConfigError, load_config
from cluster.transport import TRANSPORT_ENVIRONMENT

TEXT = "served_model_name: café\nreplicas: 2\nkv_cache:\n  host_cache_size: 2GiB\n"
EXPECTED = ClusterConfig(served_model_name="café", replicas=2, kv_cache={"host_cache_size": 2**31})


@pytest.fixture
def load(tmp_path):
    def load(content, **overrides):
        file = tmp_path / "config.yaml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(file, overrides)

    return load


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("2GiB", "2 Gi"),
        TEXT.replace("2GiB", "2147483648"),
        TEXT.replace("replicas: 2", 'replicas: "2"  # Two.'),
        f"---\n{TEXT}limits:\nrerank: {{}}\nrouting:\nredis_url: null\n",
    ],
)
def test_every_spelling_reads_the_same(load, content):
    assert load(content) == EXPECTED


@pytest.mark.parametrize("content", ["", "# Nothing yet.\n", "---\n", "kv_cache:\n"])
def test_an_empty_file_is_the_defaults(load, content):
    assert load(content) == ClusterConfig()


def test_values_are_not_read_by_the_rules_of_old_yaml(load):
    config = load("served_model_name: 1.10\nmax_batch_size: 016\nrerank: {yes_label: yes, no_label: 77}")
    assert (config.served_model_name, config.max_batch_size) == ("1.10", 16)
    assert (config.rerank.yes_label, config.rerank.no_label) == ("yes", 77)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\nreplica: 2", "line 2: unknown key 'replica'; did you mean 'replicas'"),
        ("kv_cache:\n\n  evicton: lru", "line 3: kv_cache: unknown key 'evicton'; did you mean 'eviction'"),
        ("kv_cache:\n  host_cache_size: 1,5GB", "line 2: kv_cache.host_cache_size: '1,5GB' is not a size"),
        ("kv_cache:\n  pool_ratio: [1, -1]", "line 2: kv_cache.pool_ratio.1: .* greater than 0"),
        ("\nkv_cache:\n  disk_cache_size: 1GB", "line 2: kv_cache: disk_cache_size needs disk_cache_path"),
        ("kv_cache: lru", "line 1: kv_cache: a section holds"),
        ("replicas: true", "line 1: replicas: .* integer"),
        ("replicas: 1\nreplicas: 2", "line 2: replicas is already set on line 1"),
        ("kv_cache:\n\teviction: lru", "line 2: found character"),
        ("replicas=2", "line 1: expected `key: value`"),
        ("replicas: 1\nmodel: café\n".encode("latin-1"), "line 2: .* UTF-8"),
        ("kv_cache: &a [*a]", "contain themselves"),
    ],
)
def test_an_error_names_its_line(load, content, message):
    with pytest.raises(ConfigError, match=message):
        load(content)


def test_flags_beat_the_file_and_are_not_blamed_on_it(load):
    assert load(TEXT, replicas=3).replicas == 3
    with pytest.raises(ConfigError, match=r"^replicas: "):
        load(TEXT, replicas=0)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: No such file"):
        load_config(tmp_path / "absent.yaml")


@pytest.mark.parametrize("url", ["http://:secret@host", "redis://:secret@host:port", "secret"])
def test_a_bad_redis_url_is_refused_without_its_password(url):
    with pytest.raises(ConfigError, match="redis_url") as refusal:
        load_config(overrides={"redis_url": url})
    assert "secret" not in str(refusal.value)


def test_the_shipped_serve_file_holds_valid_settings_and_the_fast_transport():
    (application,) = yaml.safe_load((files("cluster") / "serve.yaml").read_text())["applications"]
    assert load_config(overrides=application["args"]) == ClusterConfig()
    assert application["runtime_env"]["env_vars"] == TRANSPORT_ENVIRONMENT


def test_a_templates_variables_keep_their_types(load):
    config = load("chat_template_kwargs: {a: false, b: no, c: 'false', d: [0.5, 3], e: 2024-07-26, f: null}")
    expected = {"a": False, "b": False, "c": "false", "d": [0.5, 3], "e": "2024-07-26", "f": None}
    assert config.chat_template_kwargs == expected
    with pytest.raises(ConfigError, match="line 1: chat_template_kwargs: tools cannot be set"):
        load("chat_template_kwargs: {tools: 1}")


def test_a_template_is_read_once_so_that_other_nodes_need_no_file(load, tmp_path):
    file, text = tmp_path / "chat.jinja", "é\n{{ messages }}\n"
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    config = load(f"chat_template: {file}")
    file.unlink()
    assert ClusterConfig(**config.model_dump()).chat_template == text
    with pytest.raises(ConfigError, match=r"line 1: chat_template: cannot read .*No such file"):
        load(f"chat_template: {file}")
    for content in (b"", text.encode("utf-16"), b"\0".join([b"{", b"{", b""])):
        file.write_bytes(content)
        with pytest.raises(ConfigError, match="UTF-8"):
            load(f"chat_template: {file}")
