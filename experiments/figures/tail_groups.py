"""Each group's loss against ε, with one column of panels for each n."""

from collections.abc import Iterator
from itertools import product

import pandas as pd
from matplotlib.figure import Figure

from experiments.figures import style

_PARTS = {
    "training": ("accuracy_lost", "DP-SGD: accuracy lost,\nwith 95% interval"),
    "histogram": ("relative_error", "histogram:\nerror as a share of the count"),
}
_LONGEST_NAME = 24


def draw(results: pd.DataFrame) -> Iterator[tuple[str, Figure]]:
    sizes = results.n.unique()
    figure, panels = style.panels(len(_PARTS), len(sizes), 5.6, sharex=True, sharey="row")
    shares = results.groupby("group", sort=False).share.first()
    for axes, (part, size) in zip(panels, product(_PARTS, sizes), strict=True):
        measure, axis_label = _PARTS[part]
        for number, (group, share) in enumerate(shares.items()):
            rows = results[(results.part == part) & (results.n == size) & (results.group == group)]
            label = f"group {str(group)[:_LONGEST_NAME]}, {share:.1%}"
            look = style.look(number - 1) | {"label": label}
            if number == 0:
                look = style.BOUND | {"label": "everyone", "zorder": 3}
            style.estimate(axes, rows, "epsilon", measure, **look)
        style.log_x(axes, results.epsilon)
        if part == "histogram":
            style.log_y(axes)
        else:
            axes.set_title(f"n = {size:,}")
        axes.set(xlabel="ε", ylabel=axis_label)
        axes.label_outer()
    style.legend(figure, 5 if len(shares) <= 5 else 3)
    yield "tail-groups", figure
