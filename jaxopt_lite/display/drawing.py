"""What the pictures share: axes, colours, legends, and text that stays as the user wrote it."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxopt_lite.display.extras import import_extra

# Okabe and Ito's colours, which colour-blind readers can tell apart, and then some of Tol's.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
COLORS = (*_COLORS, "#882255", "#999933", "#332288", "#888888", "#44AA99")
_MARKERS = "os^Dv"
_SHADE = "#F3E3DC"
_DOT = 2  # the diameter of a point in a crowd, in printer's points


def axes_or_new(ax: Any, **options: Any) -> Any:
    if ax is not None:
        return ax
    return import_extra("matplotlib.pyplot", "jl.plot").figure(layout="constrained").add_subplot(**options)


def look(index: int) -> tuple[str, str]:
    """The colour and the marker of a series."""
    return COLORS[index % len(COLORS)], _MARKERS[index % len(_MARKERS)]


def literal(text: Any) -> str:
    return str(text).replace("$", r"\$")


def add_legend(ax: Any, entries: list[tuple[Any, str]]) -> None:
    """A legend of these handles and labels, after those that earlier pictures and the user have put on `ax`."""
    earlier = getattr(ax.get_legend(), "entries", {}) | dict(zip(*ax.get_legend_handles_labels(), strict=True))
    texts = earlier | {handle: literal(label) for handle, label in entries}
    # The search for the best place takes seconds among a million points.
    is_crowded = sum(np.size(line.get_xdata()) for line in ax.lines) >= 100_000
    # The texts go in afterwards, since matplotlib drops a label that starts with an underscore.
    legend = ax.legend(list(texts), ["-"] * len(texts), loc=_emptiest_corner(ax) if is_crowded else "best")
    if is_crowded:
        legend.set_zorder(1.9)  # under the points, since an outlier may lie in any corner
    legend.entries = texts
    for text, (handle, label) in zip(legend.get_texts(), texts.items(), strict=True):
        handle.set_label(label)  # for a later ax.legend()
        text.set_text(label)


def _emptiest_corner(ax: Any) -> str:
    ax.autoscale_view()
    samples = [line.get_transform().transform(line.get_xydata()[::50]) for line in ax.lines]
    x, y = ax.transAxes.inverted().transform(np.vstack(samples)).T
    rows, columns = {"upper": y > 0.7, "lower": y < 0.3}, {"right": x > 0.6, "left": x < 0.4}
    counts = {f"{row} {column}": np.sum(rows[row] & columns[column]) for row in rows for column in columns}
    return min(counts, key=counts.__getitem__)


def draw_points(ax: Any, x: Any, y: Any, bars: Any, index: int, is_crowd: bool) -> Any:
    """A series with its error bars or, for a crowd, as small dots without them. Returns its handle for a legend."""
    color, marker = look(index)
    if not is_crowd:
        return ax.errorbar(x, y, bars, color=color, fmt=marker, markersize=4, elinewidth=1)
    # With any `markevery`, matplotlib does not cut sorted data to the view, which would shift our indices.
    dots = ax.errorbar(x, y, color=color, fmt="o", markersize=_DOT, mew=0, alpha=0.7, rasterized=True, markevery=1)
    dots[0].draw = partial(_draw_distinct, dots[0])
    return dots


def draw_curve(ax: Any, x: Any, y: Any, style: str, index: int, is_crowd: bool, has_marker: bool) -> Any:
    """The curve through a series. Any marker shows only in the legend."""
    color, marker = look(index)
    (line,) = ax.plot(x, y, style, color=color, lw=1.5, zorder=3, marker=marker * has_marker, ms=4, markevery=[])
    if is_crowd:  # whose colour it has
        effects = import_extra("matplotlib.patheffects", "jl.plot")
        line.set_path_effects([effects.withStroke(linewidth=3.5, foreground="white")])
    return line


def _draw_distinct(line: Any, renderer: Any) -> None:
    """Of the points that share a spot half a dot wide, draws one. So any scale or zoom shows every lone point."""
    box, spot = line.axes.bbox, _DOT / 2 * line.figure.dpi / 72
    x, y = line.get_transform().transform(line.get_xydata()).T
    counts = [int(side / spot) + 3 for side in box.size]  # with a rim for what is out of view or NaN
    column, row = (
        np.fmin(np.fmax((place - start) / spot + 1, 0), count - 1).astype(np.int32)
        for place, start, count in zip((x, y), box.min, counts, strict=True)
    )
    owners = np.full(counts[0] * counts[1], -1)
    owners[column * counts[1] + row] = np.arange(len(x))
    line.set_markevery(owners[owners >= 0])
    type(line).draw(line, renderer)
    line.set_markevery(1)


def draw_runs(ax: Any, curves: dict[Any, Any], ends: bool) -> None:
    entries = []
    earlier = sum(str(line.get_gid()).startswith("run-") for line in ax.lines)
    for index, (label, curve) in enumerate(curves.items(), earlier):
        color, marker = look(index)
        layer = 2 + 1 / (index + 1)  # the first run on top
        lines = ax.plot(*curve, color=color, marker=marker if len(curve[0]) <= 100 else "", ms=3.5, zorder=layer)
        lines[0].set_gid(f"run-{index}")
        entries.append((lines[0], label))
        if ends:
            ax.plot(*(part[:1] for part in curve), "o", mfc="white", mec=color, ms=7, zorder=layer + 2)
            ax.plot(*(part[-1:] for part in curve), "*", mfc=color, mec="white", ms=15, zorder=layer + 2)
    if list(curves) != [None]:
        add_legend(ax, entries)


def draw_constraints(ax: Any, grid: Any, equations: Any, margins: Any) -> None:
    """Shades where any margin is negative or NaN, and draws the zeros of each equation. All are given on the grid."""
    # Each is shaded alone, since the least of several has kinks that a grid blurs. The shade is opaque, so it is even.
    for margin in margins:
        depth = np.max(abs(margin), where=np.isfinite(margin), initial=0) or 1
        margin = np.nan_to_num(margin / depth, nan=-1, posinf=1, neginf=-1)
        if margin.min() < 0:
            ax.contourf(*grid, margin, levels=[-2, -1e-12], colors=_SHADE, zorder=0.4).set_gid("infeasible")
    for miss in map(np.ma.masked_invalid, equations):
        if (miss < 0).any() and (miss > 0).any():
            ax.contour(*grid, miss, levels=[0], colors="0.2", linewidths=1.2, linestyles="dashed").set_gid("equation")


def residual_axes(ax: Any) -> Any:
    """A panel in the lowest quarter of the place that `ax` has. It is a child, so that layouts allow for it."""
    for child in ax.child_axes:
        if child.get_label() == "residuals":
            return child
    transforms = import_extra("matplotlib.transforms", "jl.plot")
    below = ax.inset_axes((0, 0, 1, 1), sharex=ax, label="residuals", ylabel="residual")
    below.set_axes_locator(_Share(ax, 0.24, "S"))
    ax.set_axes_locator(_Share(ax, 0.73, "N"))
    below.axhline(0, color="0.6", linewidth=0.8, zorder=1)
    ax.tick_params(axis="x", which="both", labelbottom=False)
    ax.xaxis.get_offset_text().set_visible(False)
    # So that the caller's ax.set_xlabel lands under both panels.
    under = below.transAxes + transforms.ScaledTranslation(0, -0.3, ax.figure.dpi_scale_trans)
    ax.xaxis.set_label_coords(0.5, 0, under)
    return below


class _Share(NamedTuple):
    """Places axes in a part of the room that a layout gives to `ax`."""

    ax: Any
    height: float
    side: str

    def __call__(self, *_: Any) -> Any:
        whole = self.ax.get_position(original=True)
        return whole.shrunk(1, self.height).anchored(self.side, whole)

    def get_subplotspec(self) -> Any:  # tight_layout asks for it
        return self.ax.get_subplotspec()
