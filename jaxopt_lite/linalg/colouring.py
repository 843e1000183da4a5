"""Groups of columns that one product with a matrix can find together (Curtis, Powell and Reid, 1974)."""

import itertools
from functools import reduce
from operator import or_

import numpy as np
from scipy import sparse


def colour(wanted: sparse.csr_array, others: sparse.csr_array | None, most: int) -> np.ndarray | None:
    """A colour for each column, which no `wanted` entry shares with any entry of its row. None if it takes over `most`.

    The `others` are the rest of the pattern. Each column takes the first colour that is left, the fullest first.
    """
    own, rest = wanted.tocsc(), (sparse.csc_array(wanted.shape) if others is None else others.tocsc())
    (own_rows, own_ends), (rest_rows, rest_ends) = ((memoryview(a.indices), a.indptr.tolist()) for a in (own, rest))
    # The colours in each row, as the bits of an integer.
    of_all, of_wanted = [0] * own.shape[0], [0] * own.shape[0]
    of_wanted = of_all if others is None else of_wanted
    colours = np.zeros(own.shape[1], np.int32)
    for j in np.argsort(-np.diff(own.indptr) - np.diff(rest.indptr), kind="stable").tolist():
        read, unread = own_rows[own_ends[j] : own_ends[j + 1]], rest_rows[rest_ends[j] : rest_ends[j + 1]]
        taken = reduce(or_, itertools.chain(map(of_all.__getitem__, read), map(of_wanted.__getitem__, unread)), 0)
        bit = ~taken & (taken + 1)
        colours[j] = bit.bit_length() - 1
        if bit >> most:
            return None
        for i in read:
            of_wanted[i] |= bit
        for i in () if others is None else itertools.chain(read, unread):
            of_all[i] |= bit
    return colours
