"""What Fulmen assumes of torch beyond its documentation. On a new version, the test that fails names the part."""

import ast
import re
from pathlib import Path

import kit
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from strategy_kit import Net, fit, ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

import fulmen
from fulmen.errors import MisconfigurationException
from fulmen.integrations import torch_internals
from fulmen.integrations.function_inputs import converting_function_inputs
from fulmen.integrations.torch_internals import RELIED_ON, holds, require

ENTRIES = [entry for entries in RELIED_ON.values() for entry in entries]

# Private names in the source that are not torch's, and text that only looks like one.
OF_OTHERS = {
    "omegaconf": "_get_root",
    "Python": "_asdict _current_frames _exit _fields _getframe _replace _SimpleCData _winapi",
    "jsonargparse": "_actions _check_type _check_type_ _check_value_key _group_actions _links_group _typehint",
    "torchmetrics": "_defaults _forward_cache _reductions _to_sync _update_count _sync_dist",
    "transformers": "_attn_implementation _init_weights _keys_to_ignore_on_load_unexpected _tp_plan "
    "_weight_conversions",
    "diffusers, torchao": "_fix_state_dict_keys_on_load _new_buffer",
    "TensorBoard, datasets": "_get_file_writer _starting_state_dict",
    "Fulmen, set through `vars`": "_direct",
}


@pytest.mark.parametrize(
    "entry", [pytest.param(each, marks=[pytest.mark.gpu] * ("_cuda_" in each)) for each in ENTRIES]
)
def test_torch_has(entry):
    assert holds(entry), f"torch {torch.__version__} lacks {entry}"


def _is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def test_the_list_has_every_private_name_of_torch_in_the_source():
    files = [file for file in Path(fulmen.__file__).parent.rglob("*.py") if file.name != "torch_internals.py"]
    own, used = set(), {}
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                own.add(node.name)
            elif isinstance(node, ast.keyword):
                own.add(node.arg)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                own.add(node.id)
            elif isinstance(node, ast.Attribute):
                is_stored_on_self = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) in ("self", "cls")
                (own.add if is_stored_on_self else lambda name, file=file: used.setdefault(name, file.name))(node.attr)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                used.update(dict.fromkeys([*node.module.split("."), *(each.name for each in node.names)], file.name))
    listed = set(re.findall(r"\w+", " ".join([*ENTRIES, *OF_OTHERS.values()])))
    assert {name: file for name, file in used.items() if _is_private(name) and name not in own | listed} == {}


@pytest.fixture
def unchecked():
    def forget():
        require.cache_clear()
        torch_internals._words_in.cache_clear()

    forget()
    yield
    forget()


def test_a_missing_name_stops_only_its_feature_and_names_the_version(unchecked, monkeypatch):
    monkeypatch.delattr(torch.amp.GradScaler, "unscale_")
    with pytest.raises(MisconfigurationException, match=rf"version {re.escape(torch.__version__)} lacks .*unscale_"):
        kit.trainer(precision="16-mixed")
    kit.trainer().fit(module := kit.OneWeight(), kit.batches(2))
    assert module.applied == 2


@pytest.mark.long
@ranks(1)
def test_fsdp_does_not_run_without_a_guard_that_torch_no_longer_calls():
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    FSDPParamGroup.reshard = lambda self: self.to_sharded_by_a_new_name()
    with pytest.raises(MisconfigurationException, match=r"Sharding .* lacks .*reshard uses _to_sharded"):
        fit(Net(), "fsdp", 1)


# Behaviour


def test_autograd_runs_the_newest_ready_node_first():
    order, leaves = [], [torch.ones((), requires_grad=True) for _ in range(3)]
    terms = [leaf * 2 for leaf in leaves]
    assert terms[2].grad_fn._sequence_nr() == torch.autograd._get_sequence_nr() - 1
    terms[2].grad_fn._set_sequence_nr(terms[0].grad_fn._sequence_nr() - 1)
    for index, leaf in enumerate(leaves):
        leaf.register_hook(lambda _, index=index: order.append(index))
    torch.stack(terms).sum().backward()
    assert order == [1, 0, 2]


def test_a_function_makes_its_context_in_python_before_it_looks_up_forward():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, first, scale, second):
            return first * second

        @staticmethod
        def backward(context, gradient):
            return gradient, None, gradient

    apply, first, second = Product.apply, torch.ones((), requires_grad=True), torch.ones((), requires_grad=True)
    with converting_function_inputs(lambda each: each is second, lambda each: 2 * each, lambda each, _: 3 * each):
        (product := apply(first, 1.0, second)).backward()
    assert (product, first.grad, second.grad, apply(first, 1.0, second)) == (2, 1, 3, 1)


def test_a_callback_that_a_callback_queues_runs_after_all_others():
    order, queue = [], torch.autograd.Variable._execution_engine.queue_callback
    leaf = torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: queue(lambda: order.append("later in the pass")))
    (loss := leaf * 2).register_hook(lambda _: queue(lambda: queue(lambda: order.append("queued twice"))))
    loss.backward()
    assert order == ["later in the pass", "queued twice"]


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_recomputed_pass_has_a_graph_task_and_a_reentrant_first_one_no_forward_gradients(is_reentrant):
    seen = []

    def layer(x):
        seen.append((torch._C._current_graph_task_id() != -1, torch._C._is_fwd_grad_enabled()))
        return x.sin()

    checkpoint(layer, torch.ones((), requires_grad=True), use_reentrant=is_reentrant).backward()
    assert seen[0] == (False, not is_reentrant) and seen[1][0]


def test_a_mean_cross_entropy_keeps_its_count_in_its_node():
    loss = F.cross_entropy(torch.ones(3, 2, requires_grad=True), torch.tensor([0, -100, 1]))
    node = loss.grad_fn
    assert (node.name(), node._saved_reduction, node._saved_total_weight) == ("NllLossBackward0", 1, 2)


def test_writes_count_in_the_version_except_through_data():
    weight = nn.Parameter(torch.ones(2))
    alias = weight.data
    alias.detach().add_(1)
    assert (weight._version, alias._version) == (0, 1)


def test_an_optimizers_step_is_a_wrapper_around_its_own():
    step = type(torch.optim.SGD([torch.ones(1)], 1.0)).step
    assert step.__code__ is torch.optim.Optimizer.profile_hook_step(lambda: None).__code__
    assert step.__wrapped__.__module__ == "torch.optim.sgd"


def test_clipping_reads_gradients_from_its_own_module():
    assert nn.utils.clip_grad_norm_.__module__ == "torch.nn.utils.clip_grad"


def _ddp_lists_the_parameters_that_it_waits_for():
    layers = nn.Sequential(nn.Identity(), nn.Linear(1, 1))
    layers.unused = nn.Parameter(torch.ones(1))
    model = nn.parallel.DistributedDataParallel(layers)
    model(torch.ones(1)).sum().backward()
    with pytest.raises(RuntimeError, match=r"indices which did not receive grad for rank \d+: 0"):
        model.reducer._check_reducer_finalized()


def _fsdp_gathers_into_the_same_parameters_in_every_pass():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    layer, seen = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,))), []
    layer.register_forward_pre_hook(lambda module, _: seen.append(module.weight))
    for _ in range(2):
        layer(torch.ones(2)).sum().backward()
    assert seen[0] is seen[1] and type(seen[0]) is nn.Parameter and seen[0] is not layer.weight


@pytest.mark.parametrize(
    "check", [_ddp_lists_the_parameters_that_it_waits_for, _fsdp_gathers_into_the_same_parameters_in_every_pass]
)
@ranks(2)
def test_on_ranks(check):
    dist.init_process_group("gloo")
    check()
