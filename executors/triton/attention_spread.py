"""How one attention is shared out among programs."""

from __future__ import annotations

from sferic.executors.kernels.attention_problem import Matrices, Problem
from sferic.executors.kernels.index import Var, iterations
from sferic.executors.triton import blocks
from sferic.ir.sizes import Size, hint, is_static, is_zero

FEWEST_LANES = 16  # that tl.dot takes in each dimension


def has_few_queries(problem: Problem) -> bool:
    return is_static(problem.queries) and 0 < hint(problem.queries) <= FEWEST_LANES


def lanes_for(length: Size) -> int:
    return max(FEWEST_LANES, blocks.power_of_two(hint(length)))


class Spread:
    """A program has one value of each of the `leads`, and a block of `height` of the `rows`.

    A few queries are all in one block, with those of the heads that have the same keys and values. They
    would leave most of a GPU idle, so the keys are shared among `parts` programs.
    """

    def __init__(self, problem: Problem) -> None:
        assert problem.score is not None
        self._score = score = problem.score
        self.rows: tuple[Var, ...] = (score.query,)
        self.height, self.parts = "XBLOCK", 1
        steps = [self.steps(problem.key), self.steps(problem.value)]
        width = lanes_for(max(hint(problem.width), hint(problem.value_width)))
        most_rows = blocks.most_grouped_queries(width, problem.dtype.itemsize)
        for var in reversed(score.leads) if has_few_queries(problem) else ():
            is_group = is_static(var.extent) and all(is_zero(each[var]) for each in steps)
            if is_group and hint(iterations((var, *self.rows))) <= most_rows:
                self.rows = (var, *self.rows)
        self.leads = tuple(var for var in score.leads if var not in self.rows)
        self.matrices = iterations(self.leads)
        if has_few_queries(problem):
            self.height = str(lanes_for(iterations(self.rows)))
            self.parts = blocks.splits_of_keys(hint(self.matrices), blocks.typical(problem.keys, 2048))

    def steps(self, matrices: Matrices) -> dict[Var, Size]:
        """The strides of the score's leads, and that of a row as the query's."""
        leads = zip(reversed(self._score.leads), reversed(matrices.lead))
        return {**dict(leads), self._score.query: matrices.row}
