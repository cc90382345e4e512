"""The inputs and the torch_hbmap jobs of every benchmark row.

This package uses only the released API and imports no peer library, so that compare_revisions.py
can run it against any revision. `rows` adds the peers and the tuning for benchmark.py.
"""

import re
from collections.abc import Iterator

from workloads import files, operators, solvers
from workloads.base import Row

SECTIONS = {
    "paper": solvers.list_paper_rows,
    "solves": solvers.list_solve_rows,
    "priors": solvers.list_prior_rows,
    "rules": solvers.list_rule_rows,
    "gradients": solvers.list_gradient_rows,
    "scaling": solvers.list_scaling_rows,
    "operators": operators.list_operator_rows,
    "readers": files.list_reader_rows,
    "commands": files.list_command_rows,
}


def select_rows(section: str, pattern: str) -> Iterator[Row]:
    """Yield the rows of `section` whose name matches the regular expression `pattern`."""
    return (row for row in SECTIONS[section]() if re.search(pattern, row[0]))
