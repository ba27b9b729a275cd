"""Draws slowdown against budget, a panel for each workload."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib.pyplot as plt


@dataclass(frozen=True)
class Point:
    budget_mib: int
    slowdown: float
    floor: float


def draw(curves: Mapping[str, Sequence[Point]], peaks_mib: Mapping[str, int], path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ebbtide", "font.size": 10})
    figure, panels = plt.subplots(
        1, len(curves), figsize=(3.2 * len(curves), 3), sharey=True, squeeze=False
    )
    for panel, (name, curve) in zip(panels[0], curves.items(), strict=True):
        points = sorted(curve, key=lambda point: point.budget_mib)
        budgets = [point.budget_mib for point in points]
        panel.axhline(1, color="0.75", linewidth=1, label="stock, no limit")
        panel.plot(budgets, [point.slowdown for point in points], "o-", label="ebbtide")
        panel.plot(budgets, [point.floor for point in points], "--", color="0.35", label="floor")
        panel.set_title(f"{name}.py (stock needs {peaks_mib[name]:,} MiB)", fontsize=10)
        panel.set_xlabel("budget and kernel limit, MiB")
        panel.set_xlim(left=0)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0][0].set_ylim(bottom=0)
    panels[0][0].set_ylabel("time per step, over stock's")
    panels[0][0].legend(frameon=False, loc="upper right")
    figure.tight_layout()
    figure.savefig(path, metadata={"Date": None})
