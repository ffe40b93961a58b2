"""Draws the speed-up of each case."""

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path


def draw(
    path: Path, title: str, names: Sequence[str], series: Mapping[str, Sequence[float]]
) -> None:
    """The first series has the bars, and sorts the cases."""
    import matplotlib.pyplot as plt  # which the GPU check does without

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 8})
    (label, bars), *others = series.items()
    order = sorted(range(len(names)), key=bars.__getitem__)
    rows = [names[k] for k in order]
    figure, axes = plt.subplots(figsize=(7.5, 1.2 + 0.14 * len(names)), layout="constrained")

    def legend(label: str, values: Sequence[float]) -> str:
        return f"{label}: {statistics.geometric_mean(values):.1f} (geometric mean)"

    axes.barh(
        rows, [bars[k] - 1 for k in order], left=1, color="#7fb2d9", label=legend(label, bars)
    )
    for label, values in others:
        axes.plot(
            [values[k] for k in order],
            rows,
            "D",
            markersize=3,
            color="#1b3a57",
            label=legend(label, values),
        )
    axes.set_xscale("log")
    ticks = [2.0**k for k in range(-1, math.ceil(math.log2(max(bars))) + 1)]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        title=title, xlabel="lanefold's speed, as a multiple of the rival's", ylim=(-1, len(names))
    )
    axes.legend(loc="lower right")
    figure.savefig(
        path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None
    )
