"""One tenant's large request and another's small one, on one replica with the default limits."""

import json
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from statistics import median

import psutil
import pytest

from tests.model.checkpoints import tiny_llama
from tests.server.client import Client, eventually, prompt

KEYS = {"hog": "key-of-the-hog", "quiet": "key-of-the-quiet"}
ADMIN_KEY = "key-of-the-admin"
QUESTION = prompt("question", 20)
PROMPTLY_S = 2


@pytest.fixture(scope="module")
def cluster(start_server, tmp_path_factory):
    # One small head, or the long prompt's attention would take minutes.
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    model = tiny_llama(tmp_path_factory.mktemp("long"), max_position_embeddings=131_072, **heads)
    with start_server(
        model=str(model),
        tenants=[{"name": name, "api_key_env": f"KEY_{name.upper()}"} for name in KEYS],
        environment={f"KEY_{name.upper()}": key for name, key in KEYS.items()}
        | {"SALTERN_ADMIN_KEY": ADMIN_KEY},
    ) as running:
        yield running


@pytest.fixture(scope="module")
def tenants(cluster):
    return {name: Client(cluster.url, key) for name, key in KEYS.items()}


@pytest.fixture(scope="module")
def admin(cluster):
    client = Client(cluster.url, KEYS["quiet"])
    client.http.headers["Authorization"] = f"Bearer {ADMIN_KEY}"
    return client


def replica(admin):
    (only,) = admin.replicas().values()
    return only


@contextmanager
def in_flight(client, admin, tokens, max_tokens, **fields):
    """Sends a request, and hangs up on leaving. The replica must then give everything back."""
    body = json.dumps(client.body(tokens, max_tokens, **fields)).encode()
    url = client.http.base_url
    connection = HTTPConnection(url.host, url.port)
    headers = {"Authorization": client.http.headers["Authorization"], "Content-Type": "application/json"}
    with closing(connection):
        connection.request("POST", "/v1/completions", body, headers)
        yield
    eventually(lambda: not admin.slots_in_use())


@pytest.fixture(scope="module")
def assert_prompt(tenants, admin):
    """On a busy machine the replica's CPU time is the better clock. The hog never lets it stand still."""
    expected = tenants["quiet"].complete(QUESTION, 20).text
    process = psutil.Process(replica(admin)["pid"])

    def clocks():
        return time.monotonic(), sum(process.cpu_times()[:2])

    def check(tenant):
        seconds = []
        for _ in range(3):
            before = clocks()
            assert tenants[tenant].complete(QUESTION, 20).text == expected
            seconds.append([round(end - start, 2) for start, end in zip(before, clocks(), strict=True)])
        print("The short request's wall and CPU seconds:", seconds)
        assert median(map(min, seconds)) < PROMPTLY_S

    return check


def test_a_neighbour_is_answered_while_64_choices_hold_every_seat(tenants, admin, assert_prompt):
    preemptions = admin.counter("preemptions")
    with in_flight(tenants["hog"], admin, prompt("choices", 20), 60_000, n=64, temperature=1):
        eventually(lambda: replica(admin)["running"] == 64)
        assert_prompt("quiet")
        eventually(lambda: replica(admin)["running"] == 64)
        assert admin.counter("preemptions") > preemptions


def test_a_neighbour_is_answered_while_one_beam_search_holds_every_seat(tenants, admin, assert_prompt):
    with in_flight(tenants["hog"], admin, prompt("beams", 20), 10_000, n=64, use_beam_search=True):
        admin.busy_replica()
        assert_prompt("quiet")
        eventually(lambda: replica(admin)["running"] == 1)


@pytest.mark.timeout(900)
def test_short_requests_are_answered_deep_into_a_long_prompt_and_beside_its_choices(
    tenants, admin, assert_prompt
):
    tokens, before = prompt("long", 100_000), admin.counter("computed_tokens")
    with in_flight(tenants["hog"], admin, tokens, 10_000, n=64, temperature=1):
        eventually(lambda: admin.counter("computed_tokens") - before > 85_000, 600)
        assert_prompt("quiet")
        assert_prompt("hog")
        assert admin.counter("computed_tokens") - before < 100_000
        eventually(lambda: replica(admin)["running"] > 1, 240)
        assert_prompt("quiet")
        eventually(lambda: replica(admin)["running"] == 64)
        assert_prompt("quiet")
