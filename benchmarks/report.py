"""The table and the chart."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import Row

HEADER = "| Path | agentserve | Compared with | Ratio | p50 / p99 ms |\n|---|--:|---|--:|--:|"


def table_row(row: Row) -> str:
    latency = f"{row.figures.p50:.2f} / {row.figures.p99:.2f}" if row.figures else ""
    cells = [row.path, f"{_number(row.ours)} {row.unit}", f"{row.peer_name}: {_number(row.peer)}"]
    return "| " + " | ".join([*cells, f"{row.ratio:.2f}", latency]) + " |"


def verdict(row: Row) -> str:
    """For the terminal alone: the docs state figures."""
    if row.met is None:
        return ""
    bound = f"≤ {row.at_most:.3g}" if row.at_most is not None else f"≥ {row.at_least:g}"
    return f" {bound}, {'met' if row.met else 'MISSED'}"


def write(rows: Sequence[Row], path: Path) -> None:
    path.write_text("\n".join([HEADER, *map(table_row, rows), ""]))


def draw(rows: Sequence[Row], path: Path) -> None:
    """The main costs, each as a share of the peer's."""
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    costs = [row for row in reversed(rows) if row.is_cost and row.at_most is not None and row.at_most < 2]
    labels = [f"{row.path}: {row.ratio:.2f} of {row.peer_name}".replace("`", "") for row in costs]
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "agentserve", "font.size": 9}
    figure, axes = pyplot.subplots(figsize=(10, 1 + 0.3 * len(costs)), layout="constrained")
    axes.barh(labels, [row.ratio for row in costs], color="#2b6cb0")
    axes.axvline(1, color="grey", linewidth=0.8, linestyle="--")
    axes.set_xlabel("Cost as a share of the peer's; less is better")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
