import runpy
from pathlib import Path


def test_the_documented_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "docs" / "examples" / "toy_engine.py"))
    assert [line.partition("reused ")[2] for line in capsys.readouterr().out.splitlines()] == [
        "0 tokens from []",
        "6 tokens from ['device', 'device']",
        "0 tokens from []",
        "9 tokens from ['host', 'host', 'host']",
    ]
