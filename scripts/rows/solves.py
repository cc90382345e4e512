"""Total variation with each operator, at the default rule's λ, until every x is within 1e-3."""

from collections.abc import Mapping
from functools import partial

from timing import Job, time_job
from torch import Tensor
from workloads.solvers import SolveWorkload

from rows import Cells, compare_timings
from rows.peer_problem import PeerProblem
from rows.peers import PeerSolvers
from torch_hbmap.core.tensors import compute_norm

ACCURACY = 1e-3
# A peer times out at this multiple of our time.
TIMEOUT_FACTOR = 4


def measure_row(workload: SolveWorkload, peers: Mapping[str, Job] | None = None) -> Cells:
    """Compare against `peers`, or by default against the tuned iterative solvers."""
    reference = workload.run(tol=ACCURACY / 10, max_iter=4000).x

    def compute_error(x: Tensor) -> float:
        """Return the largest relative error of a sample, in units of `ACCURACY`."""
        return (compute_norm(x - reference) / compute_norm(reference)).max().item() / ACCURACY

    for tol in (ACCURACY * factor for factor in (16, 8, 5, 3, 2, 1.4, 1, 0.5, 0.25, 0.1)):
        if compute_error((result := workload.run(tol=tol)).x) <= 1:
            break
    job, iteration_count = (
        partial(workload.run, tol=tol),
        round(result.iterations.float().mean().item()),
    )
    problem = PeerProblem(workload.y, workload.operator, workload.prior)

    def apply_operators() -> None:
        for _ in range(iteration_count):
            problem.operator.adjoint(problem.operator(problem.get_image(problem.start)))
            for _, transform in problem.prior.parts():
                transform.adjoint(transform(problem.start))

    if not peers:
        solvers = PeerSolvers(problem, workload.calibration)
        peers = solvers.create_tuned_jobs(compute_error, TIMEOUT_FACTOR * time_job(job)[1])
    variants = {"Default `tol`": workload.run, "Operators only": apply_operators}
    cells = {"Iterations": str(iteration_count)} | compare_timings(job, peers, variants)
    return cells if peers else cells | {"Speed-up": f">{TIMEOUT_FACTOR}"}
