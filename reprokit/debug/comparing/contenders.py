"""One side of a comparison: a program, and what runs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from reprokit.debug.comparing.engines import Engine, OutsideEngine, OwnEngine, input_values
from reprokit.debug.comparing.graphs import Graph
from reprokit.debug.oracle import Oracle
from reprokit.errors import ExecutionError
from reprokit.plan.functions import Functions
from reprokit.plan.support import require_support
from reprokit.runtimes.outcome import Outcome


class Contender:
    def __init__(self, graph: Graph, oracle: Oracle) -> None:
        self.graph, self.program, self.oracle = graph, graph.program, oracle
        self.own = OwnEngine(graph, oracle)
        """Runs it on `cpu`, whatever its backend is."""
        self.engine: Engine = self.own
        if oracle.runtime.is_outside:
            self.engine = OutsideEngine(graph, oracle)
            return
        require_support(self.program)
        if oracle.runtime.name != "cpu":
            self.engine = OwnEngine(graph, oracle, oracle.runtime.name)

    @cached_property
    def _runner(self) -> Callable[[Mapping[str, Any]], Outcome]:
        return self.oracle.runtime.runner(self.program, self.oracle.seed, Functions(self.oracle.functions))

    def run(self, feed: Mapping[str, Any]) -> Outcome:
        """A backend under test gets the whole program, since it may go wrong only where it fuses ops.

        No bit of `cpu` depends on fusion, so it goes op by op, with the kernels that the rest of the comparison needs.
        """
        if self.engine is not self.own:
            return self.oracle.run_on(self.program, feed) if self.oracle.runtime.is_outside else self._runner(feed)
        graph = self.graph
        try:
            values = self.own.evaluate(graph.ops, input_values(graph, feed), list(graph.outputs.values()))
        except ExecutionError as error:
            return Outcome("cpu", "error", message=str(error))
        return Outcome("cpu", outputs={name: values[value] for name, value in graph.outputs.items()})
