"""A file of strict JSON that holds arrays and labels exactly, is written whole or not at all, and shows damage.

A `Section` is a plain JSON object. Any other value that JSON lacks is an object with a "type".
"""

import contextlib
import datetime
import hashlib
import json
import math
import os
import shutil
import uuid
import zoneinfo
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from jaxopt_lite.display.extras import import_extra

FORMAT, VERSION = "jaxopt_lite fit", 1
_MOST_VALUES = 10**8  # up to 2 GB of text
_LONGEST_HEADER = 4096  # bytes


class Section(SimpleNamespace):
    """Entries whose names are ours, unlike the keys of a dict."""


def write(path: Any, content: Section) -> None:
    """One line for the header, and one for each entry."""
    if (count := _count(content)) > _MOST_VALUES:
        raise ValueError(
            f"The file would hold {count:,} values, and the limit is {_MOST_VALUES:,}. Leave the data out with "
            "data=False, or write fit.to_xarray() in a binary format."
        )
    lines = [f'"{key}": {_text(value)},\n'.encode() for key, value in vars(content).items()]
    lines[-1] = lines[-1].removesuffix(b",\n") + b"}\n"
    header = json.dumps({"format": FORMAT, "version": VERSION, "sha256": _digest(lines)})
    _replace(Path(path).resolve(), [f"{header[:-1]},\n".encode(), *lines])


def read(path: Any) -> Section:
    with Path(path).open("rb") as file:
        header = _header(file.readline(_LONGEST_HEADER), path)
        lines = file.readlines()
    with reading(path):
        if _digest(lines) != header["sha256"]:
            raise ValueError("it was cut short or changed, so that its checksum is wrong")
        text = b"".join([b"{", *lines]).decode()
        del lines
        return json.loads(text, object_hook=_decoded)


@contextlib.contextmanager
def reading(path: Any) -> Iterator[None]:
    """In this context, content that makes no sense is reported as damage."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        reason = f"it lacks {error.name!r}" if isinstance(error, AttributeError) else str(error).rstrip(".")
        raise ValueError(f"{path} is damaged: {reason}. Restore it from a copy, or save the fit again.") from error


def is_storable(value: Any) -> bool:
    try:
        _text(jax.tree.map(lambda leaf: None if isinstance(leaf, np.ndarray | jax.Array) else leaf, value))
    except TypeError:
        return False
    return True


def _header(line: bytes, path: Any) -> dict[str, Any]:
    header = {}
    with contextlib.suppress(ValueError):
        header = json.loads(line.rstrip(b",\r\n") + b"}")
    if header.get("format") != FORMAT or type(header.get("version")) is not int or header["version"] < 1:
        raise ValueError(f"{path} is not a saved fit, or is damaged or reformatted. Give a file that fit.save wrote.")
    if header["version"] > VERSION:
        raise ValueError(
            f"{path} has version {header['version']} of the format, and this release reads up to version {VERSION}. "
            "Upgrade jaxopt_lite."
        )
    return header


def _digest(lines: list[bytes]) -> str:
    """Without the ends of the lines, which git and other tools convert."""
    digest = hashlib.sha256()
    for line in lines:
        digest.update(line.rstrip(b"\r\n"))
    return digest.hexdigest()


def _replace(path: Path, lines: list[bytes]) -> None:
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise OSError(f"Cannot save to {path}. Give the name of an ordinary file, in a folder that exists.")
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _count(value: Any) -> int:
    leaves = jax.tree.leaves(list(vars(value).values()))
    return sum(_count(leaf) if type(leaf) is Section else getattr(leaf, "size", 1) for leaf in leaves)


def _text(value: Any) -> str:
    return json.dumps(_encoded(value), allow_nan=False, separators=(",", ":"))


def _encoded(value: Any) -> Any:
    """By exact type, since a subclass such as an enum would come back as something else."""
    kind = type(value)
    if value is None or kind in (str, bool, int) or (kind is float and math.isfinite(value)):
        return value
    if kind is Section:
        return {key: _encoded(part) for key, part in vars(value).items()}
    if kind is list:
        return list(map(_encoded, value))
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return {"type": "scalar" if isinstance(value, np.generic) else "array"} | _array_entries(np.asarray(value))
    name = f"pandas.{kind.__name__}" if kind.__module__.startswith("pandas") else _NAMES.get(kind)
    if name not in _KINDS:
        raise TypeError(
            f"{value!r:.80} is of type {kind.__name__}, which a file cannot hold. Use labels that are text, numbers, "
            "dates, times or tuples of those."
        )
    return {"type": name, "value": _encoded(_KINDS[name][0](value))}


def _decoded(entries: dict[str, Any]) -> Any:
    if (name := entries.get("type")) is None:
        return Section(**entries)
    if name in ("array", "scalar"):
        array = _array(entries["dtype"], entries["shape"], entries["values"])
        return array if name == "array" else array[()]
    return _KINDS[name][1](entries["value"])


def _array_entries(array: np.ndarray) -> dict[str, Any]:
    flat, kind = array.ravel(), array.dtype.kind
    if kind in "fc" and np.finfo(array.dtype).bits <= 64:
        flat = np.stack([flat.real, flat.imag], axis=1).ravel() if kind == "c" else flat
        values = flat.tolist()
        for place in np.flatnonzero(~np.isfinite(flat)).tolist():
            values[place] = _word(values[place])
    elif kind in "biuUTMm":
        values = (flat.astype({"M": str, "m": np.int64}[kind]) if kind in "Mm" else flat).tolist()
    elif kind == "O":
        values = list(map(_encoded, flat))
    else:
        raise TypeError(f"An array holds {array.dtype}, which a file cannot. Convert it to numbers, text or dates.")
    return {"dtype": "str" if kind in "UT" else array.dtype.name, "shape": list(array.shape), "values": values}


def _array(name: str, shape: list[int], values: list[Any]) -> np.ndarray:
    if (dtype := np.dtype(name)).kind == "c":
        flat = np.array(values, np.finfo(dtype).dtype).view(dtype)
    else:
        flat = np.fromiter(values, dtype) if dtype.kind == "O" else np.array(values, dtype)
    if flat.shape != (math.prod(shape),):
        raise ValueError(f"an array of shape {tuple(shape)} has {flat.size:,} values")
    return flat.reshape(shape)


def _word(number: float) -> str:
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def _pairs(mapping: Any) -> list[list[Any]]:
    return list(map(list, mapping.items()))


def _moment(moment: Any) -> list[Any]:
    return [moment.isoformat(), getattr(moment.tzinfo, "key", getattr(moment.tzinfo, "zone", None))]  # zoneinfo or pytz


def _in_zone(moment: Any, zone: str | None) -> Any:
    return moment if zone is None else moment.astimezone(zoneinfo.ZoneInfo(zone))


def _pandas() -> Any:
    return import_extra("pandas", "A file with pandas' dates for labels")


_NAMES: dict[type, str] = {OrderedDict: "table"} | {
    kind: kind.__name__
    for kind in (float, tuple, dict, datetime.date, datetime.time, datetime.datetime, datetime.timedelta)
}
# How each type is written, and how it is read.
_KINDS: dict[Any, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "float": (_word, float),
    "tuple": (list, tuple),
    "dict": (_pairs, dict),
    "table": (_pairs, OrderedDict),
    "date": (datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time.isoformat, datetime.time.fromisoformat),
    "datetime": (_moment, lambda v: _in_zone(datetime.datetime.fromisoformat(v[0]), v[1])),
    "timedelta": (lambda t: [t.days, t.seconds, t.microseconds], lambda v: datetime.timedelta(*v)),
    "pandas.Timestamp": (
        lambda t: [*_moment(t), t.unit],
        lambda v: _in_zone(_pandas().Timestamp(v[0]), v[1]).as_unit(v[2]),
    ),
    "pandas.Timedelta": (lambda t: t.to_timedelta64(), lambda v: _pandas().Timedelta(v)),
}
