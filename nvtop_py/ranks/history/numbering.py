"""A node numbers ranks, functions, groups and series by its layout, and a job's history has its own."""

import numpy as np
from msgspec import Struct

from nvtop_py.core.arrays import Flags, Ints, ints


class Numbering(Struct, frozen=True):
    """Translates one node's rows for one of its jobs. Both mappings go by a column's name in the model."""

    numbers: dict[str, Ints]  # the job's number for each of the node's
    own: dict[str, Flags]  # which of the node's belong to this job; it lacks a column where all do

    def rows(self, values: tuple[int, ...] | None, columns: tuple[str, ...]) -> Ints:
        """Returns the job's rows of a table in a sample."""
        rows = ints(values or ()).reshape(-1, len(columns))
        for column, name in enumerate(columns):
            if name in self.own:
                rows = rows.compress(self.own[name][rows[:, column]], 0)
            if name in self.numbers:
                rows[:, column] = self.numbers[name][rows[:, column]]
        return rows

    def add_column(self, name: str, count: int, numbers: dict[int, int]) -> None:
        """The node has `count` such things, and `numbers` translates those that are this job's."""
        # The entry after the last is -1, so that -1, which stands for none, translates to itself.
        self.numbers[name] = np.full(count + 1, -1)
        self.numbers[name][list(numbers)] = list(numbers.values())
        if len(numbers) < count:
            self.own[name] = self.numbers[name] >= 0
