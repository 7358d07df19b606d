"""This module plots the hit rate against the cache's memory."""

from pathlib import Path

from matplotlib.figure import Figure

from warmstate.replay.run import Outcome
from warmstate.system.sizes import format_size


def plot(outcomes: list[Outcome], title: str, path: Path) -> None:
    ordered = sorted(outcomes, key=lambda outcome: outcome.cache_bytes)
    budgets = sorted({outcome.cache_bytes for outcome in outcomes})
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for disk_bytes in sorted({outcome.disk_bytes for outcome in outcomes}):
        points = [
            (each.cache_bytes, 100 * each.hit_rate) for each in ordered if each.disk_bytes == disk_bytes
        ]
        label = f"{ordered[0].policy} policy" + (f", {format_size(disk_bytes)} of disk" if disk_bytes else "")
        axes.plot(*zip(*points, strict=True), marker="o", label=label)
    axes.axhline(100 * ordered[0].ceiling, color="grey", linestyle="--", label="ceiling without prewarm")
    axes.set_xscale("log", base=2)
    axes.set_xticks(budgets, [format_size(budget) for budget in budgets])
    axes.set(xlabel="cache memory", ylabel="hit rate (%)", title=title, ylim=(0, None))
    axes.legend()
    figure.savefig(path, dpi=140)
