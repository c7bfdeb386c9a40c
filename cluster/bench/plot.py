"""`python -m cluster.bench.plot REPORT.json IMAGE [NAME]...`: draws what `saltern bench --json` printed."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def main(report_path: str, image_path: str, *names: str) -> None:
    report = json.loads(Path(report_path).read_text())
    labels = names or [server["url"] for server in report["servers"]]
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (workload, row) in zip(figure.subplots(2, 3).flat, report["workloads"].items(), strict=False):
        for index, (label, result) in enumerate(zip(labels, row["results"], strict=True)):
            if result:
                spread = [[result["median"] - result["min"]], [result["max"] - result["median"]]]
                axes.barh(label, result["median"], xerr=spread, color=f"C{index}")
        axes.invert_yaxis()
        axes.set_title(
            f"{workload}: {row['unit']}" + ("" if row["unit"].endswith("/s") else ", less is better")
        )
    figure.savefig(image_path, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
