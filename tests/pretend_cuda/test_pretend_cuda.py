"""What the GPU tests rely on. All but the tests of garbage and of the counters hold for a real GPU too."""

import pretend_cuda
import pytest
import torch
import torch.distributed as dist
from split_kit import language_model, make_batches
from strategy_kit import on_ranks

pytestmark = pytest.mark.gpu


@pytest.fixture
def pretend_only():
    if not pretend_cuda.is_on():
        pytest.skip("only pretend GPUs promise this")


def captured(function, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        result = function()
    return graph, result


def test_a_graph_runs_no_python_and_keeps_its_constants_and_addresses():
    factors, state = [2.0, 3.0], {"total": (total := torch.ones((), device="cuda"))}
    graph, _ = captured(lambda: state["total"].mul_(factors.pop()))
    assert total.item() == 1
    state["total"] = torch.zeros_like(total)
    graph.replay(), graph.replay()
    assert (total.item(), factors) == (9, [2.0])


def test_replays_draw_what_eager_calls_would():
    torch.manual_seed(0)
    expected = [torch.rand(3, device="cuda") for _ in range(2)]
    torch.manual_seed(0)
    graph, drawn = captured(lambda: torch.rand(3, device="cuda"))
    for each in expected:
        graph.replay()
        assert drawn.equal(each)


@pytest.mark.parametrize("read", [lambda x: x[0].item(), lambda x: x.tolist(), lambda x: x[x > 0], torch.unique])
def test_a_read_is_a_wait(read):
    values = torch.ones(2, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            read(values)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu(count=2)
def test_devices_do_not_mix():
    for other in ("cpu", "cuda:1"):
        with pytest.raises(RuntimeError, match="same device"):
            torch.ones(2, device="cuda:0") + torch.ones(2, device=other)


def test_sparse_gradients_are_those_of_the_cpu():
    def stepped(device):
        table = torch.nn.Embedding.from_pretrained(torch.ones(3, 2, device=device), freeze=False, sparse=True)
        for rows in ([0, 1, 1], [1]):
            table(torch.tensor(rows, device=device)).sum().backward()
        torch.optim.SGD(table.parameters(), 0.5).step()
        return table.weight, table.weight.grad.coalesce()

    on_gpu = stepped("cuda")
    assert all(each.is_cuda for each in on_gpu)
    torch.testing.assert_close(on_gpu, stepped("cpu"), check_device=False, rtol=0, atol=0)


def test_a_capture_cannot_hold_a_read(pretend_only):  # on a real GPU this leaves the generator broken
    value = torch.ones((), device="cuda")
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        captured(value.item)


def test_what_a_capture_makes_is_garbage_until_the_first_replay(pretend_only):
    values = torch.ones(2, device="cuda")
    graph, (doubled, counts) = captured(lambda: (values * 2, torch.zeros(2, dtype=torch.long, device="cuda")))
    assert doubled.isnan().all() and counts.tolist() == [-1, -1] and values.tolist() == [1, 1]
    graph.replay()
    assert doubled.tolist() == [2, 2] and counts.tolist() == [0, 0]


def test_a_replay_overwrites_what_later_graphs_of_its_pool_left(pretend_only):
    value = torch.ones((), device="cuda")
    first, one = captured(lambda: value * 1)
    second, two = captured(lambda: one + 1, first.pool())
    apart, three = captured(lambda: value * 3)
    first.replay(), second.replay(), apart.replay()
    assert [one, two, three] == [1, 2, 3]
    first.replay()
    assert one == 1 and two.isnan() and three == 3


def test_waits_and_blocking_uploads_are_counted(pretend_only):
    waits, uploads = pretend_cuda.waits(), pretend_cuda.blocking_uploads()
    total = torch.ones(2).cuda() + torch.ones(2).cuda(non_blocking=True)
    assert (pretend_cuda.waits(), pretend_cuda.blocking_uploads()) == (waits, uploads + 1)
    assert total.tolist() == [2, 2] and pretend_cuda.waits() == waits + 1


def test_two_streams_race_unless_one_waits(pretend_only):
    values, side = torch.ones(2, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side), pytest.raises(RuntimeError, match=r"aten::add races with aten::fill_"):
        values + 1
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        doubled = values * 2
    with pytest.raises(RuntimeError, match="races with aten::mul"):
        values.zero_()
    side.record_event().synchronize()
    assert doubled.tolist() == [2, 2]


def test_cudnn_moves_weights_and_has_no_backward_pass_in_evaluation():
    layer = torch.nn.GRU(2, 3).cuda().eval()
    assert len({weight.untyped_storage().data_ptr() for weight in layer.parameters()}) == 1
    with pytest.raises(RuntimeError, match="only be called in training mode"):
        layer(torch.ones(4, 2, device="cuda"))[0].sum().backward()


def _break_nccls_rules():
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    torch.cuda.set_device(rank)
    own, groups = torch.ones(1, device=rank), [dist.new_group(), dist.new_group()]
    with pytest.raises(RuntimeError, match="communicator is bound"):
        dist.all_reduce(torch.ones(1, device=1 - rank))
    with pytest.raises(RuntimeError, match="can deadlock"):
        dist.isend(own, 1 - rank)
    with pytest.raises(RuntimeError, match="can deadlock"):
        dist.all_reduce(own, group=groups[rank], async_op=True)


@pytest.mark.gpu(count=2)
def test_nccl_takes_one_device_and_one_order(pretend_only):
    on_ranks(2, _break_nccls_rules)


def test_a_mixture_of_experts_finds_the_properties_that_it_reads():
    pytest.importorskip("transformers")
    model = language_model("mixtral", num_local_experts=2, num_hidden_layers=1)
    batch = make_batches()[0]
    expected = model(**batch).loss
    found = model.cuda()(**{key: rows.cuda() for key, rows in batch.items()}).loss
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-4, atol=1e-4)
