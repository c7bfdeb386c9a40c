"""`saltern replay`, from its checked options to its output."""

import json
from pathlib import Path

from rich.console import Console
from rich.progress import track

from cluster.replay.replica import Setup
from cluster.replay.report import as_table, plot, summarize
from cluster.replay.simulation import replay
from cluster.replay.trace import read_trace

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def run(trace: Path, setup: Setup, *, as_json: bool, plot_path: Path | None) -> None:
    """Raises `ValueError` or `OSError` with one line for the user."""
    if setup.capacity_tokens < setup.tokens_per_block:
        raise ValueError(f"--capacity-tokens must be at least one block, {setup.tokens_per_block}")
    if plot_path and plot_path.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"--plot must end in one of {', '.join(_PLOT_SUFFIXES)}")
    if plot_path and not plot_path.parent.is_dir():
        raise ValueError(f"--plot: there is no folder {plot_path.parent}")
    requests = read_trace(trace, setup.tokens_per_block)
    errors = Console(stderr=True)
    jobs = list(
        track(
            replay(requests, setup),
            "Replaying",
            total=len(requests),
            console=errors,
            transient=True,
            disable=not errors.is_terminal,
        )
    )
    summary = summarize(requests, jobs, setup)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        Console(markup=False).print(as_table(summary))
    if plot_path:
        plot(jobs, summary, plot_path)
