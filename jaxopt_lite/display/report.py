"""The summary of a fit."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxopt_lite.display.table import Summary, join
from jaxopt_lite.result import batch_notes
from jaxopt_lite.status import Status, has_failed

_MOST_ROWS = 24
_STRONG_CORRELATION = 0.9
_MOST_CORRELATIONS = 10
_UNDETERMINED = "The data does not determine {}: fix or remove a parameter, or subtract a huge offset from the data."
_BARELY = "The data barely determines {}: trust neither value nor error. Fix a parameter, or measure where it matters."
_FELL_BACK = "The given start failed, so a search found another."
_RIVAL = "Another minimum fits about as well{}. Use bounds or p0 to choose."


def report(fit: Any, level: float, method: str) -> Summary:
    """The summary of a `Fit`."""
    if fit.status.ndim:
        return _group_report(fit) if fit.groups and len(fit.groups) <= _MOST_ROWS else _batch_report(fit)
    columns, names, more = fit.columns(level, method), fit.names, []
    if fit.groups:
        places = np.arange(len(names))
        columns, names = (
            {label: fit._listed(column, places) for label, column in columns.items()},
            fit._labelled(places),
        )
        shown = max(_MOST_ROWS, len(fit.shared))
        names, more = names[:shown], [f"{len(names) - shown:,} more are in to_frame()."] * (len(names) > shown)
    table = [["parameter", "value", "stderr", "t", "p", f"{100 * level:g} % from", "to", ""]]
    for i, name in enumerate(names):
        row = {label: column[i] for label, column in columns.items()}
        digits = _digits(row["value"], row["stderr"])
        value, lower, upper = (f"{row[label]:.{digits}g}" for label in ("value", "lower", "upper"))
        marks = {"fixed": row["fixed"], "tied": row["tied"], "at bound": row["at_bound"]}
        marks |= {"unidentifiable": not row["identifiable"], "barely determined": row["barely_determined"]}
        errors = [f"{row['stderr']:.4g}", f"{row['t']:.4g}", f"{row['p']:.3g}", lower, upper]
        if row["fixed"] or not np.isfinite(row["stderr"]):
            errors = ["" if row["fixed"] else errors[0], "", "", "", ""]
        table.append([name, value, *errors, ", ".join(mark for mark, applies in marks.items() if applies)])
    overall = {label: np.asarray(value).item() for label, value in fit.overall().items()}
    figures = [f"{label}: {value:{',' if isinstance(value, int) else '.8g'}}" for label, value in overall.items()]
    return Summary.of(
        table,
        [*more, *figures, *([] if fit.groups else _correlations(fit)), fit.message, *fit._model.note.splitlines()],
    )


def _group_report(fit: Any) -> Summary:
    table = [[", ".join(map(str, fit._by)), *(word for name in fit.names for word in (name, "±")), ""]]
    rows = zip(fit.groups, *map(np.asarray, (fit.params, fit.stderr, fit.status)), strict=True)
    for label, values, errors, status in rows:
        cells = (
            cell for v, e in zip(values, errors, strict=True) for cell in (f"{v:.{_digits(v, e) - 1}g}", f"{e:.2g}")
        )
        table.append([str(label), *cells, Status(status).name if has_failed(status) else ""])
    return Summary.of(table, _batch_notes(fit))


def some_groups(fit: Any, mask: np.ndarray) -> str:
    """'groups a, b and c'."""
    labels = [str(fit.groups[i]) for i in np.flatnonzero(mask)[:6]]
    return f"group{'s' * (len(labels) > 1)} {join(labels, 5)}"


def failures(fit: Any) -> list[str]:
    """How many groups succeeded, and which did not and why."""
    status = np.asarray(fit.status)
    codes = np.unique(status[has_failed(status)])
    named = (f"In {some_groups(fit, status == code)}: {Status(code).message}" for code in codes)
    return [batch_notes(status, "groups")[0], *named]


def _batch_report(fit: Any) -> Summary:
    good = np.asarray(fit.success)
    values, errors = np.asarray(fit.params)[good], np.asarray(fit.stderr)[good]
    table = [["parameter", "median", "5 %", "95 %", "median stderr", ""]]
    for i, name in enumerate(fit.names if good.any() else ()):
        numbers = [*np.percentile(values[:, i], [50, 5, 95]), np.median(errors[:, i])]
        table.append([name, *(f"{number:.6g}" for number in numbers), ""])
    return Summary.of(table, _batch_notes(fit))


def _batch_notes(fit: Any) -> list[str]:
    succeeded, *failed = failures(fit) if fit.groups else batch_notes(fit.status, "fits")
    places = (lambda fits: f"In {some_groups(fit, fits)}") if fit.groups else lambda fits: f"{np.sum(fits):,}"
    return [
        succeeded,
        *(f"{places(fits)}: {note}" for note, fits in doubts(fit, together=False)),
        *failed,
        *fit._model.note.splitlines(),
    ]


def doubts(fit: Any, together: bool = True) -> Iterator[tuple[str, np.ndarray]]:
    """Each note on the start, and on parameters that the data leaves in doubt, with a mask of the fits it is about.

    A note names one parameter or, if `together`, all of its kind in those fits.
    """
    good = np.broadcast_to(fit.success, fit.params.shape[:-1])
    if fit._search is not None:
        found = np.asarray(fit._search)
        values = (f"{fit.names[i]} = {found[1 + k]:.4g}" for k, i in enumerate(fit._free))
        rival = _RIVAL.format("" if good.ndim else f", near {join(list(values))}")
        notes = (_FELL_BACK, good & ~np.isnan(found[..., 0])), (rival, good & ~np.isnan(found[..., 1]))
        yield from ((text, np.asarray(fits)) for text, fits in notes if fits.any())
    for text, flags in (_UNDETERMINED, ~np.asarray(fit.identifiable)), (_BARELY, fit.barely_determined):
        flags = flags & good[..., None]
        groups = np.unique(flags[flags.any(axis=-1)], axis=0) if together else np.diag(flags[good].any(axis=0))
        for group in groups[groups.any(axis=1)]:
            names = [name for name, named in zip(fit.names, group, strict=True) if named]
            fits = (flags == group).all(axis=-1) if together else flags[..., group.argmax()]
            yield text.format(join(names)), np.asarray(fits)


def _digits(value: float, stderr: float) -> int:
    """Enough to show the value to a hundredth of its error."""
    return min(15, math.ceil(math.log10(abs(value) / stderr)) + 3) if 0 < 1e3 * stderr < abs(value) < math.inf else 6


def _correlations(fit: Any) -> list[str]:
    with np.errstate(all="ignore"):
        matrix = np.triu(np.asarray(fit.cov) / np.outer(fit.stderr, fit.stderr), 1)
    is_free = ~np.asarray(fit.tied)  # a tie is a correlation that the user has asked for
    pairs = np.argwhere((np.abs(matrix) > _STRONG_CORRELATION) & is_free & is_free[:, None])
    pairs = pairs[np.argsort(-np.abs(matrix[tuple(pairs.T)]), kind="stable")]
    lines = [
        f"strong correlation of {fit.names[i]} and {fit.names[j]}: {matrix[i, j]:+.4f}"
        for i, j in pairs[:_MOST_CORRELATIONS]
    ]
    return lines + [f"{len(pairs) - len(lines):,} more pairs are strongly correlated"] * (len(pairs) > len(lines))
