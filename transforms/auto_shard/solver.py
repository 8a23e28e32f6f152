"""Solves a placement problem as an integer program, with HiGHS."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from ...core.diagnostics import PirError
from .problem import Cost, Decision, Problem, Side

# Among plans that take equally long, the one that holds less wins.
_TIE_BREAK = 1e-5


class Solution(NamedTuple):
    chosen: dict[Decision, Any]
    seconds: float
    memory: float
    # No plan within the limit takes less than this.
    bound: float


def _failure(status: str) -> PirError:
    return PirError(
        f"the solver HiGHS failed, with the status '{status}'", hint="this says nothing of whether a plan fits"
    )


class Solver:
    """A node has a 0-1 variable for each option. An edge with costs has a flow between the states of its ends."""

    def __init__(self, problem: Problem) -> None:
        self.costs: list[Cost] = []
        self.counts: list[int] = []
        self.first: dict[Decision, int] = {}
        self.rows: list[tuple[dict[int, float], float]] = []
        for node in problem.nodes.values():
            self.first[node] = len(self.costs)
            self.rows.append((dict.fromkeys(range(len(self.costs), len(self.costs) + len(node.options)), 1), 1))
            self.costs += node.costs
            self.counts += [node.count] * len(node.options)
        self.integers = len(self.costs)
        for edge in problem.edges.values():
            sources, targets = self._by_state(edge.source), self._by_state(edge.target)
            if edge.cost is None:
                for state in sources | targets:
                    self._equate(sources.get(state, []), targets.get(state, []))
                continue
            leaving: dict[Any, list[int]] = {state: [] for state in sources}
            arriving: dict[Any, list[int]] = {state: [] for state in targets}
            for source, target in itertools.product(sources, targets):
                if (cost := edge.cost(source, target)) is not None:
                    leaving[source].append(len(self.costs))
                    arriving[target].append(len(self.costs))
                    self.costs.append(cost)
                    self.counts.append(edge.count)
            for options, flows in ((sources, leaving), (targets, arriving)):
                for state in options:
                    self._equate(options[state], flows[state])

    def _by_state(self, side: Side) -> dict[Any, list[int]]:
        columns: dict[Any, list[int]] = {}
        for index, state in enumerate(side.states, self.first[side.node]):
            columns.setdefault(state, []).append(index)
        return columns

    def _equate(self, left: list[int], right: list[int]) -> None:
        row: dict[int, float] = dict.fromkeys(left, 1)
        for column in right:
            row[column] = row.get(column, 0) - 1
        self.rows.append(({column: factor for column, factor in row.items() if factor}, 0))

    def solve(self, memory: float | None, time_limit: float, cutoff: float | None = None) -> Solution | None:
        """The fastest plan within `memory` or, with None, the smallest. A plan above `cutoff` seconds is of no use."""
        import highspy
        import numpy as np

        seconds, state, activations, gradients = np.array(self.costs, float).reshape(-1, 4).T * self.counts
        peaks = [state + activations, state + gradients]
        most = max(float(peak[: self.integers].max(initial=0)) for peak in peaks) or 1.0
        unit = max(float(np.median(seconds[seconds > 0])) if seconds.any() else 1.0, 1e-12)
        # One more variable, the last, is the peak.
        timed = np.append(seconds / unit, _TIE_BREAK)
        objective = timed if memory is not None else np.append(_TIE_BREAK * timed[:-1] / max(timed.max(), 1), 1.0)
        rows = [
            *self.rows,
            *(({**{int(i): peak[i] / most for i in np.flatnonzero(peak)}, len(seconds): -1}, 0) for peak in peaks),
        ]

        model = highspy.HighsLp()
        model.num_col_, model.num_row_, model.col_cost_ = len(objective), len(rows), objective
        model.col_lower_ = np.zeros(len(objective))
        model.col_upper_ = np.append(np.ones(len(seconds)), highspy.kHighsInf if memory is None else memory / most)
        model.row_upper_ = [total for _, total in rows]
        model.row_lower_ = [*(total for _, total in self.rows), *[-highspy.kHighsInf] * len(peaks)]
        matrix = model.a_matrix_
        matrix.format_, matrix.start_ = (
            highspy.MatrixFormat.kRowwise,
            np.cumsum([0, *(len(row) for row, _ in rows)]),
        )
        matrix.index_, matrix.value_ = (
            [c for row, _ in rows for c in row],
            [f for row, _ in rows for f in row.values()],
        )
        kinds = highspy.HighsVarType
        model.integrality_ = [kinds.kInteger] * self.integers + [kinds.kContinuous] * (len(objective) - self.integers)

        solver = highspy.Highs()
        options = {"output_flag": False, "time_limit": max(time_limit, 0.0), "mip_rel_gap": 1e-4}
        for name, value in (options | ({"objective_bound": cutoff / unit} if cutoff else {})).items():
            solver.setOptionValue(name, value)
        if highspy.HighsStatus.kError in (solver.passModel(model), solver.run()):
            raise _failure(solver.modelStatusToString(solver.getModelStatus()))
        info = solver.getInfo()
        if info.primal_solution_status != int(highspy.kSolutionStatusFeasible):
            status, known = solver.getModelStatus(), highspy.HighsModelStatus
            if status == known.kTimeLimit:
                raise TimeoutError
            if status not in (known.kInfeasible, known.kUnboundedOrInfeasible, known.kObjectiveBound):
                raise _failure(solver.modelStatusToString(status))
            return None
        values = np.array(solver.getSolution().col_value[:-1]).round()
        chosen = {
            node: node.options[int(values[first : first + len(node.options)].argmax())]
            for node, first in self.first.items()
        }
        taken = float(seconds @ values)
        bound = taken * (1 - min(info.mip_gap, 1)) if memory is not None else 0.0
        return Solution(chosen, taken, max(float(peak @ values) for peak in peaks), bound)
