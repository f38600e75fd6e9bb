"""The types of the arrays that go into a graph and come out of it.

A tap is an inner tensor that a text asks to have returned, such as `keys.3`. `hidden_states.i` is the input of
layer i, and `encoding` is the encoder's output. A site is a tap that can also be edited.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]  # False on a token that is hidden
Rows = slice | Integers  # an index into a tensor's rows
Arrays = dict[str, NDArray[Any]]  # a graph's inputs or outputs, by name
Activations = dict[str, Floats]  # by tap, a row for each token
