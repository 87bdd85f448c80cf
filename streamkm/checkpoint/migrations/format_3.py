"""Builds the tables of format 3 for a migration. A later format needs a frozen copy of `stored/tables.py` here."""

from typing import Any

import numpy as np

from streamkm.checkpoint.migrations.format_2 import Data


def build_table(dtype: np.dtype, shape: int | tuple[int, ...], **values: Any) -> Data:
    """Return a table whose columns have `values`, or else zeros. A nested table takes a dict."""
    table: Data = {}
    for name in dtype.names or ():
        if dtype[name].names:
            table[name] = build_table(dtype[name], shape, **values.pop(name, {}))
        else:
            table[name] = np.zeros(shape, dtype[name])
            table[name][...] = values.pop(name, 0)
    assert not values, values.keys()
    return table
