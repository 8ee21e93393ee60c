"""Draws docs/performance.svg from the first table of docs/performance.md. It needs matplotlib."""

from itertools import takewhile
from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def advantages() -> dict[str, float]:
    lines = PAGE.read_text().partition("|---:|\n")[2].splitlines()
    found = {}
    for line in takewhile(bool, lines):
        model, workload, figure, _, _, ratio = (cell.strip() for cell in line.strip("|").split("|"))
        more_is_better = figure.endswith(("tokens/s", ", tokens"))
        label = f"{model} {workload}: {figure.removesuffix(', ms')}".replace(" :", ":")
        found[label] = float(ratio) if more_is_better else 1 / float(ratio)
    return found


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kvrelay"})
    rows = advantages()
    figure, axes = plt.subplots(figsize=(9, 6), layout="constrained")
    colours = ["#2a6fb0" if value >= 1 else "#c8553d" for value in rows.values()]
    axes.bar_label(axes.barh(list(rows), list(rows.values()), color=colours), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Times as good as vLLM on one H200")
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})


if __name__ == "__main__":
    main()
