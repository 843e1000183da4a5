"""Input as users bring it, turned into arrays or refused with the reason."""

from jaxopt_lite.inputs.arrays import (
    as_array,
    as_floats,
    is_key,
    is_traced,
    remainder,
    require_integer_room,
    require_resolved,
    widened,
)
from jaxopt_lite.inputs.faults import all_finite, locate, require_finite, require_none
from jaxopt_lite.inputs.labels import (
    as_pandas,
    has_columns,
    named_columns,
    require_aligned,
    require_same_order,
    require_symmetric_labels,
)
from jaxopt_lite.inputs.pytrees import as_args, as_rows, as_stacks, as_start
from jaxopt_lite.inputs.scalars import as_cost, as_count, as_tolerance

__all__ = [
    "all_finite",
    "as_args",
    "as_array",
    "as_cost",
    "as_count",
    "as_floats",
    "as_pandas",
    "as_rows",
    "as_stacks",
    "as_start",
    "as_tolerance",
    "has_columns",
    "is_key",
    "is_traced",
    "locate",
    "named_columns",
    "remainder",
    "require_aligned",
    "require_finite",
    "require_integer_room",
    "require_none",
    "require_resolved",
    "require_same_order",
    "require_symmetric_labels",
    "widened",
]
