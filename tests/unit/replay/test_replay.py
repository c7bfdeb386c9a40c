import json
from collections import OrderedDict
from itertools import takewhile

import pytest
from typer.testing import CliRunner

from cluster.cli import app
from tests.unit.replay.traces import BLOCK, agents, write

LINE = '{"timestamp": 0, "input_length": 1030, "hash_ids": [1, 2, 3]}'


def run(path, *options, blocks=100):
    return CliRunner().invoke(app, ["replay", str(path), "--capacity-tokens", str(blocks * BLOCK), *options])


def figures(path, *options, **settings):
    result = run(path, "--json", *options, **settings)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("blocks", [8, 100])
def test_one_replica_under_lru_hits_exactly_what_a_plain_lru_does(tmp_path, blocks):
    trace, cache, hits = agents(200), OrderedDict(), 0
    for _, ids in trace:
        hits += len(list(takewhile(cache.__contains__, ids)))
        for each in reversed(ids):
            cache[each] = cache.pop(each, None)
        while len(cache) > blocks:
            cache.popitem(last=False)
    report = figures(write(tmp_path / "trace", trace), "--eviction", "lru", blocks=blocks)
    assert report["hit_rate"] == hits * BLOCK / report["prompt_tokens"] < report["unbounded_hit_rate"]


def test_times_are_the_queue_the_fetch_and_the_prefill(tmp_path):
    # The second request keeps the first one's replica busy, so the third fetches its ten blocks from there.
    ten = list(range(10))
    trace = [(0, ten), (10, [*ten, *range(20, 60)]), (10.5, ten)]
    report = figures(write(tmp_path / "trace", trace), "--replicas", "2")
    ttfts = [(10 * BLOCK + 7) / 8000, (40 * BLOCK + 7) / 8000, 10 * BLOCK / 80_000 + 7 / 8000]
    assert report["ttft_mean_s"] == pytest.approx(sum(ttfts) / 3)
    assert report["peer_hit_rate"] == report["hit_rate"] / 2
    alone = figures(tmp_path / "trace")
    assert alone["ttft_mean_s"] == pytest.approx((ttfts[0] + 2 * ttfts[1] - 0.5 + 7 / 8000) / 3)


def test_routing_by_cost_beats_the_baselines(tmp_path):
    path = write(tmp_path / "trace", agents(200))
    cost, *baselines = (
        figures(path, "--replicas", "4", "--policy", policy, blocks=60)
        for policy in ("cost", "round-robin", "least-load")
    )
    for baseline in baselines:
        assert cost["hit_rate"] > baseline["hit_rate"] + 0.1
        assert cost["ttft_mean_s"] < baseline["ttft_mean_s"]


def test_a_table_and_a_plot_come_of_a_file_saved_on_windows(tmp_path):
    (tmp_path / "trace").write_bytes(f"\ufeff{LINE}\r\n\r\n{LINE}".encode())
    result = run(tmp_path / "trace", "--plot", str(tmp_path / "plot.png"))
    assert "49.7%" in result.stdout
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (LINE[:-9], "not a JSON object"),
        ("[1, 2]", "not a JSON object"),
        (LINE.replace("timestamp", "time"), "timestamp"),
        (LINE.replace(": 0", ": NaN"), "timestamp"),
        (LINE.replace("1030", "-4"), "input_length"),
        (LINE.replace("1030", "true"), "input_length"),
        (LINE.replace("2,", "null,"), "hash_ids.1"),
        (LINE.replace("1030", "40"), "--tokens-per-block"),
    ],
)
def test_a_malformed_line_is_reported_by_its_number(tmp_path, line, complaint):
    (tmp_path / "trace").write_text(f"{LINE}\n\n{line}\n")
    result = run(tmp_path / "trace")
    assert result.exit_code == 2
    assert "line 3: " in result.stderr and complaint in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("data", "complaint"), [(None, "cannot read"), (b"\n", "no requests"), (b"\x1f\x8b", "UTF-8")]
)
def test_an_unusable_file_gets_one_line(tmp_path, data, complaint):
    if data:
        (tmp_path / "trace").write_bytes(data)
    result = run(tmp_path / "trace")
    assert (result.exit_code, complaint in result.stderr) == (2, True)
