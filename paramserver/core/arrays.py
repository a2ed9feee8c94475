"""Names for the kinds of arrays that every package passes around."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
# Arrays by name, with one row for each env or each transition.
Columns = dict[str, Array]
# Nested dicts and lists of a network's arrays.
Params = Any
