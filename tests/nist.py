"""NIST's Statistical Reference Datasets, read from ../shared/data."""

import re
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.numpy import cos, exp, pi, sin

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "data" / "nist"


def _chwirut(x, b1, b2, b3):
    return exp(-b1 * x) / (b2 + b3 * x)


def _saturation(x, b1, b2):
    return b1 * (1 - exp(-b2 * x))


def _gauss(x, b1, b2, b3, b4, b5, b6, b7, b8):
    return b1 * exp(-b2 * x) + b3 * exp(-((x - b4) ** 2) / b5**2) + b6 * exp(-((x - b7) ** 2) / b8**2)


def _lanczos(x, b1, b2, b3, b4, b5, b6):
    return b1 * exp(-b2 * x) + b3 * exp(-b4 * x) + b5 * exp(-b6 * x)


def _cubic_ratio(x, b1, b2, b3, b4, b5, b6, b7):
    return (b1 + b2 * x + b3 * x**2 + b4 * x**3) / (1 + b5 * x + b6 * x**2 + b7 * x**3)


def _enso(x, b1, b2, b3, b4, b5, b6, b7, b8, b9):
    cycles = (12, b2, b3), (b4, b5, b6), (b7, b8, b9)
    return b1 + sum(c * cos(2 * pi * x / period) + s * sin(2 * pi * x / period) for period, c, s in cycles)


MODELS = {
    "Bennett5": lambda x, b1, b2, b3: b1 * (b2 + x) ** (-1 / b3),
    "BoxBOD": _saturation,
    "Chwirut1": _chwirut,
    "Chwirut2": _chwirut,
    "DanWood": lambda x, b1, b2: b1 * x**b2,
    "ENSO": _enso,
    "Eckerle4": lambda x, b1, b2, b3: b1 / b2 * exp(-0.5 * ((x - b3) / b2) ** 2),
    "Gauss1": _gauss,
    "Gauss2": _gauss,
    "Gauss3": _gauss,
    "Hahn1": _cubic_ratio,
    "Kirby2": lambda x, b1, b2, b3, b4, b5: (b1 + b2 * x + b3 * x**2) / (1 + b4 * x + b5 * x**2),
    "Lanczos1": _lanczos,
    "Lanczos2": _lanczos,
    "Lanczos3": _lanczos,
    "MGH09": lambda x, b1, b2, b3, b4: b1 * (x**2 + x * b2) / (x**2 + x * b3 + b4),
    "MGH10": lambda x, b1, b2, b3: b1 * exp(b2 / (x + b3)),
    "MGH17": lambda x, b1, b2, b3, b4, b5: b1 + b2 * exp(-x * b4) + b3 * exp(-x * b5),
    "Misra1a": _saturation,
    "Misra1b": lambda x, b1, b2: b1 * (1 - (1 + b2 * x / 2) ** -2),
    "Misra1c": lambda x, b1, b2: b1 * (1 - (1 + 2 * b2 * x) ** -0.5),
    "Misra1d": lambda x, b1, b2: b1 * b2 * x / (1 + b2 * x),
    "Nelson": lambda x, b1, b2, b3: b1 - b2 * x[0] * exp(-b3 * x[1]),
    "Rat42": lambda x, b1, b2, b3: b1 / (1 + exp(b2 - b3 * x)),
    "Rat43": lambda x, b1, b2, b3, b4: b1 / (1 + exp(b2 - b3 * x)) ** (1 / b4),
    "Roszman1": lambda x, b1, b2, b3, b4: b1 - b2 * x - jnp.arctan(b3 / (x - b4)) / pi,
    "Thurber": _cubic_ratio,
}


class Nonlinear(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    starts: np.ndarray
    params: np.ndarray
    stderr: np.ndarray


def section(text, title):
    """The lines that a file's header gives for a title."""
    first, last = map(int, re.search(rf"{title}\s+\(lines\s+(\d+) to\s+(\d+)\)", text).groups())
    return text.splitlines()[first - 1 : last]


def nonlinear(name):
    text = (FOLDER / "nls" / f"{name}.dat").read_text()
    table = np.loadtxt([line.partition("=")[2] for line in section(text, "Starting Values")]).T
    y, *x = np.loadtxt(section(text, "Data")).T
    return Nonlinear(np.squeeze(x), np.log(y) if name == "Nelson" else y, table[:2], table[2], table[3])


def digits(value, certified):
    """Digits of agreement, for the worst entry."""
    return -np.log10(np.max(np.abs(np.asarray(value) / certified - 1)) + 1e-16)


LINEAR = ["Filip", "Longley", "NoInt1", "NoInt2", "Norris", "Pontius", *(f"Wampler{i}" for i in range(1, 6))]


class Linear(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    intercept: bool
    params: np.ndarray
    stderr: np.ndarray
    r2: float


def linear(name):
    text = (FOLDER / "lls" / f"{name}.dat").read_text()
    orders, params, stderr = np.array(re.findall(r"^ +B(\d+) +(\S+) +(\S+) *$", text, re.MULTILINE), float).T
    y, *x = np.loadtxt(section(text, "Data")).T
    x = np.transpose(x) if len(x) > 1 else x[0][:, None] ** orders[orders > 0]
    return Linear(x, y, orders[0] == 0, params, stderr, float(re.search(r"R-Squared +(\S+)", text)[1]))


def perturbed_starts(name, count=10):
    """`count` starts near each published one, with every parameter between half and twice its published value."""
    starts = np.repeat(nonlinear(name).starts, count, axis=0)
    return starts * 2 ** np.random.default_rng(list(MODELS).index(name)).uniform(-1, 1, starts.shape)
