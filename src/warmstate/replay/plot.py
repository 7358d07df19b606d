"""This module plots the hit rate against the cache's memory."""

from pathlib import Path

from matplotlib.figure import Figure

from warmstate.replay.run import Outcome
from warmstate.system.sizes import format_size


def plot(outcomes: list[Outcome], title: str, path: Path) -> None:
    ordered = sorted(outcomes, key=lambda outcome: outcome.cache_bytes)
    budgets = [outcome.cache_bytes for outcome in ordered]
    percentages = [100 * outcome.hit_rate for outcome in ordered]
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(budgets, percentages, marker="o", label=f"{ordered[0].policy} policy")
    axes.axhline(100 * ordered[0].ceiling, color="grey", linestyle="--", label="unlimited memory")
    axes.set_xscale("log", base=2)
    axes.set_xticks(budgets, [format_size(budget) for budget in budgets])
    axes.set(xlabel="cache memory", ylabel="hit rate (%)", title=title, ylim=(0, None))
    axes.legend()
    figure.savefig(path, dpi=140)
