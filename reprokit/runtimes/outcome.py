"""What a backend did with one feed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from reprokit.ir.tensors import map_tensors, tensor_digest
from reprokit.ir.types import TensorType, type_of_array


class Digested(NamedTuple):
    """An output of which only the digest is kept."""

    type: TensorType
    digest: str

    @classmethod
    def of(cls, array: np.ndarray) -> Digested:
        return cls(type_of_array(array), tensor_digest(array).hex())


@dataclass
class Outcome:
    """What a backend did with one feed."""

    source: str
    status: str = "ok"
    """Or `error`, `crash` or `timeout`."""
    outputs: dict[str, Any] = field(default_factory=dict)
    message: str = ""
    is_exact: bool = False
    """Whether it comes from one of our own backends, whose bits are specified."""
    is_unsupported: bool = field(default=False, compare=False)
    """Whether the runtime says of its error that it has no kernel for this. Bundles do not store it."""
    headline: str = field(default="", compare=False)
    """The line of `message` that says what went wrong, without the runtime's wrappers. Bundles do not store it."""

    def __post_init__(self) -> None:
        self.headline = self.headline or self.message.strip().partition("\n")[0]

    @property
    def has_digests(self) -> bool:
        """Whether the outputs are kept as digests only."""
        found: list[bool] = []
        map_tensors(lambda x: found.append(isinstance(x, Digested)), self.outputs)
        return any(found)
