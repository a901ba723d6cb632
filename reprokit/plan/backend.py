"""What the executor needs of a backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

if TYPE_CHECKING:
    from reprokit.loops import Placeholder, Tensor

Runner = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
"""Takes input arrays and returns new arrays. No result depends on the floating-point mode that its caller has set."""


class Backend(Protocol):
    """A backend that also has `needs_every_step = True` is given even the tiny tensors that NumPy would compute."""

    name: str

    def prepare(self, inputs: Sequence[Placeholder], outputs: Sequence[Tensor]) -> Runner:
        """A function from arrays for `inputs` to new arrays for `outputs`."""
