"""A block of iterations, including updates of λ and the stopping test, has no host sync."""

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import MEASUREMENTS, simulate_measurement
from tests.host_sync import HostSyncRecorder
from tests.model_cases import CASES, create_case
from torch_hbmap.iteration import loop


@pytest.fixture
def block_syncs(monkeypatch):
    """For each block that runs, its synchronising operations and whether it had a mask."""
    records, run_block = [], loop.run_block

    def run_recorded_block(iteration, state, active, start, stop):
        with HostSyncRecorder() as recorder:
            result = run_block(iteration, state, active, start, stop)
        records.append((recorder.operations, active is not None))
        return result

    monkeypatch.setattr(loop, "run_block", run_recorded_block)
    return records


def test_recorder_detects_each_kind_of_sync():
    x = torch.ones(3)
    for sync in (lambda: bool(x.any()), x.nonzero, lambda: x[x > 0], lambda: x.new_tensor([1])):
        with HostSyncRecorder() as recorder:
            sync()
        assert recorder.operations


@pytest.mark.parametrize("name", CASES)
def test_block_has_no_host_sync(name, block_syncs):
    model, operator, y = create_case(**CASES[name])
    model(y, operator, 5.0)  # fills the cache of the wavelet matrices
    block_syncs.clear()
    model(y, operator, 5.0)
    assert block_syncs
    assert [operations for operations, _ in block_syncs if operations] == []


@pytest.mark.parametrize("rule", [hb.AutoLambda, hb.LeastSquares])
def test_masked_search_block_has_no_host_sync(photo, rule, block_syncs):
    operator = MEASUREMENTS["function"]((32, 32))
    y = torch.cat(
        [simulate_measurement(photo[..., ::2, ::2], operator, sigma) for sigma in (1, 60)]
    )
    hb.reconstruct(torch.cat([y, 0 * y[:1]]), operator, rule=rule())
    assert any(masked for _, masked in block_syncs)
    assert [operations for operations, _ in block_syncs if operations] == []


def test_backward_block_has_no_host_sync(block_syncs):
    model, operator, y = create_case("blur-circular")
    x = model(y.requires_grad_(), operator, 5.0).x
    block_syncs.clear()
    x.square().sum().backward()
    assert block_syncs
    assert [operations for operations, _ in block_syncs if operations] == []


def test_loop_reads_one_value_per_block(photo, block_syncs):
    operator, counts = MEASUREMENTS["blur-circular"]((64, 64)), []
    y = simulate_measurement(photo, operator, 5)
    for max_iter in (2, 100):
        block_syncs.clear()
        with HostSyncRecorder() as recorder:
            hb.reconstruct(y, operator, 5.0, rule=0.1, tol=0, max_iter=max_iter)
        counts.append(len(recorder.operations) - len(block_syncs))
    assert counts[0] == counts[1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available")
# The SVD synchronises inside its kernel, and so does autograd's derivation of an adjoint.
@pytest.mark.parametrize("name", [n for n in CASES if n != "nuclear" and "function" not in n])
def test_block_replays_as_cuda_graph(name, monkeypatch):
    model, operator, y = create_case(**CASES[name], tol=0, max_iter=12)
    arguments, run_block = (y.cuda(), operator.cuda(), 5.0), loop.run_block
    expected = model.cuda()(*arguments).x

    def replay_block(*block_arguments):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = run_block(*block_arguments)
        graph.replay()
        return result

    monkeypatch.setattr(loop, "run_block", replay_block)
    x = model(*arguments).x
    model.cpu()
    torch.testing.assert_close(x, expected)
