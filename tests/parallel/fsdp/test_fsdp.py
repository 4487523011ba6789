"""FSDP's options, and the ways in which `fully_shard` alone hangs or is wrong without a word."""

import copy
import functools
import pickle

import pytest
import torch
import torch.distributed as dist
from strategy_kit import ROWS, Block, Net, assert_same_weights, batches_for, fit, make_trainer, plain_loop, ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    BackwardPrefetch,
    CPUOffload,
    FSDPModule,
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardingStrategy,
    fully_shard,
    wrap,
)
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor

import fulmen as L
from fulmen.errors import MisconfigurationException, RankError
from fulmen.plugins import FSDPPrecision, ShardedScaler, TorchCheckpointIO
from fulmen.strategies import FSDPStrategy, ModelParallelStrategy, StrategyRegistry
from fulmen.weights.meta_init import Materialiser

BLOCKS = {"blocks.0", "blocks.1"}


class Spy(L.Callback):
    """Notes how the module lies in memory between backward and the update."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.units = {name for name, each in module.named_modules() if isinstance(each, FSDPModule)}
        self.whole = {name for name, p in module.named_parameters() if not isinstance(p, DTensor)}
        self.held = sum(p.to_local().numel() for p in module.parameters() if isinstance(p, DTensor))


def check(model, strategy="fsdp", devices=2, reference=None, tolerance=1e-5, **flags):
    expected, spy = plain_loop(reference or model, rows=ROWS[:36]), Spy()
    fit(model, strategy, devices, ROWS[:36], callbacks=[spy, *flags.pop("callbacks", [])], **flags)
    assert_same_weights(model, expected, tolerance)
    return spy


@ranks(2)
def test_policies_choose_the_units():
    layers = {f"{block}.{layer}" for block in BLOCKS for layer in ("up", "down")}
    for policy, units in [
        (None, BLOCKS),
        ({nn.Linear}, {"first", "head", *layers}),
        (90, layers),
        (lambda module: isinstance(module, Block), BLOCKS),
        (wrap.ModuleWrapPolicy({Block}), BLOCKS),
        (functools.partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls={Block}), BLOCKS),
        (functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=100), BLOCKS),
    ]:
        spy = check(Net(), FSDPStrategy(auto_wrap_policy=policy))
        assert (spy.units, spy.whole) == (units, set())
        assert spy.held < 0.6 * sum(p.numel() for p in Net().parameters())
    with pytest.raises(MisconfigurationException, match="matches no submodule"):
        check(Net(), FSDPStrategy(auto_wrap_policy={nn.Conv1d}))


@ranks(2)
def test_options_of_fsdp1():
    model = Net()
    ignoring = FSDPStrategy(ignored_modules=[model.first], ignored_states=[model.blocks[0].up.bias])
    assert check(model, ignoring, gradient_clip_val=1e9).whole == {"first.weight", "first.bias", "blocks.0.up.bias"}
    for options in [
        {"cpu_offload": CPUOffload(True), "sharding_strategy": ShardingStrategy.SHARD_GRAD_OP, "use_orig_params": True},
        {"device_mesh": init_device_mesh("cpu", (2,)), "device_id": torch.device("cpu"), "forward_prefetch": True},
        {"process_group": dist.new_group([0, 1]), "sync_module_states": False},
    ]:
        assert check(Net(), FSDPStrategy(**options)).units == BLOCKS


@ranks(4)
def test_hybrid_sharding_on_given_groups_and_an_overflow_in_one_shard():
    dist.init_process_group("gloo")
    shards, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    replicas, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    check(Net(), FSDPStrategy(sharding_strategy="HYBRID_SHARD", process_group=(shards, replicas)), 4)

    class Overflowing(Net):
        def on_after_backward(self):
            if self.global_rank == 3:
                self.first.weight.grad.to_local().fill_(float("inf"))

    for scaler in (None, ShardedGradScaler("cpu", init_scale=64.0)):
        model, precision = Overflowing(), FSDPPrecision("16-mixed", scaler)
        before = precision.scaler.get_scale()
        fit(model, "fsdp_hybrid", 4, ROWS[:12], plugins=[precision])
        assert precision.scaler.get_scale() == before / 2
        assert_same_weights(model, Net().state_dict(), 0)


@ranks(2)
def test_activation_checkpointing_runs_blocks_again_and_keeps_names():
    for options in (
        {"activation_checkpointing_policy": {Block}},
        {"activation_checkpointing": Block, "auto_wrap_policy": set()},
    ):
        model, calls = Net(), []
        model.blocks[0].up.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        check(model, FSDPStrategy(**options), reference=Net())
        assert len(calls) == 2 * 3
        assert "forward" not in vars(model.blocks[0])


class WithBuffers(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.ones(7))
        self.norm = nn.BatchNorm1d(7)

    def hidden(self, rows):
        self.dtypes = (rows.dtype, self.first.weight.dtype, self.shift.dtype, self.norm.running_mean.dtype)
        return self.norm(super().hidden(rows) + self.shift)


@ranks(2)
def test_mixed_precision_casts_parameters_buffers_and_inputs():
    half, full = torch.bfloat16, torch.float32
    for strategy, precision, dtypes in [
        ("fsdp", "bf16-mixed", (full, half, full, full)),
        (FSDPStrategy(mixed_precision=MixedPrecision(half, full, half)), "32-true", (half, half, half, full)),
        ("fsdp", "16-true", (torch.float16,) * 4),
        ("fsdp", "64-true", (torch.float64,) * 4),
    ]:
        model = WithBuffers()
        fit(model, strategy, 2, ROWS[:12], precision=precision)
        assert model.dtypes == dtypes
        assert model.shift.dtype == model.first.weight.dtype == dtypes[-1]
    check(Net(), FSDPStrategy(mixed_precision=MixedPrecisionPolicy(half, full)), tolerance=8e-3)


@ranks(2)
def test_ranks_start_from_the_weights_of_rank_zero():
    dist.init_process_group("gloo")
    check(Net(seed=dist.get_rank()), reference=Net(seed=0))


@ranks(2)
def test_the_module_is_given_back_as_it_came():
    model = Net()
    parameters, attributes = list(model.parameters()), [set(vars(each)) for each in model.modules()]
    check(model, num_sanity_val_steps=1)
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert [type(each) for each in model.modules()] == [type(each) for each in Net().modules()]
    assert [set(vars(each)) - {"_trainer"} for each in model.modules()] == attributes
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    check(pickle.loads(pickle.dumps(copy.deepcopy(model))), "ddp")


@ranks(2)
def test_an_optimizer_from_before_sharding_trains():
    class Early(Net):
        def __init__(self):
            super().__init__()
            self.optimizer = super().configure_optimizers()

        def configure_optimizers(self):
            return self.optimizer

    model = Early()
    check(model, reference=Net())
    with pytest.raises(MisconfigurationException, match="inside configure_optimizers"):
        fit(model, "fsdp", 2)


@ranks(3)
def test_meta_device_gives_the_weights_of_an_ordinary_build():
    trainer = make_trainer("fsdp", 3)
    with trainer.init_module(empty_init=True):
        model = Net()
    assert model.first.weight.is_meta
    reference = Net()
    torch.manual_seed(0)
    check(model, devices=3, reference=reference)
    assert isinstance(model.first.weight, DTensor)  # it never was whole, and may not fit

    reference.load_state_dict(plain_loop(reference, rows=ROWS[:36]))
    with torch.no_grad():
        torch.testing.assert_close(model(ROWS), reference(ROWS))
    check(model, devices=3, reference=reference)


@ranks(2)
def test_meta_device_with_param_init_fn_and_a_parent_that_initialises_its_children():
    class Own(Net):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(7))
            self.blocks[1].up.weight = self.blocks[0].up.weight

    def initialise(module):
        assert sum(not p.is_meta and not isinstance(p, DTensor) for p in model.blocks.parameters()) <= 7
        module.to_empty(device="cpu", recurse=False)
        for parameter in module.parameters():
            parameter.normal_()

    with torch.device("meta"):
        model, unfilled = Own(), Own()
    fit(model, FSDPStrategy(param_init_fn=initialise), 2, limit_train_batches=0)
    assert model.blocks[1].up.weight is model.blocks[0].up.weight
    upper, lower = model.blocks[0].up.bias.full_tensor().chunk(2)
    assert not torch.equal(upper, lower)
    if dist.get_rank() == 0:
        with pytest.raises(MisconfigurationException, match=r"gain is on the meta device.*reset_parameters"):
            Materialiser(torch.device("cpu"))("", unfilled)


class Odd(Net):
    """Tied across units, frozen, unused, and without dimensions."""

    def __init__(self):
        super().__init__()
        self.blocks[1].up.weight = self.blocks[0].up.weight
        self.blocks[0].down.requires_grad_(False)
        self.unused, self.blocks[1].unused = nn.Linear(3, 3), nn.Linear(3, 3)
        self.gain, self.unused_gain = nn.Parameter(torch.tensor(0.9)), nn.Parameter(torch.tensor(0.9))

    def hidden(self, rows):
        return super().hidden(rows) * self.gain

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01, eps=1e-4, weight_decay=0.5, foreach=True)


@ranks(2)
def test_tied_frozen_unused_and_scalar_parameters():
    model = Odd()
    assert check(model).whole == {"gain", "unused_gain"}
    assert model.blocks[1].up.weight is model.blocks[0].up.weight

    class Fused(Odd):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01, eps=0.1, fused=True)

    check(Fused(), tolerance=1e-3, plugins=[FSDPPrecision("16-mixed", ShardedScaler("cpu", init_scale=64.0))])


@ranks(2)
def test_a_logged_norm_is_that_of_all_shards():
    class Logging(Net):
        def on_before_optimizer_step(self, optimizer):
            self.log("largest", nn.utils.clip_grad_norm_(self.blocks.parameters(), 1e9, norm_type=float("inf")))

    reference = Net()
    reference.loss(ROWS[:12]).backward()
    largest = max(parameter.grad.abs().max() for parameter in reference.blocks.parameters())
    torch.testing.assert_close(fit(Logging(), "fsdp", 2, ROWS[:12]).callback_metrics["largest"], largest)


@ranks(2)
def test_penalties_on_parameters_and_gradients_need_one_unit():
    class OnParameters(Net):
        def loss(self, rows):
            return super().loss(rows) + 0.1 * sum(parameter.square().sum() for parameter in self.parameters())

    class OnGradients(Net):
        def loss(self, rows):
            inputs = rows.clone().requires_grad_()
            (gradient,) = torch.autograd.grad(self(inputs).sum(), inputs, create_graph=True)
            return super().loss(rows) + gradient.square().mean()

    for kind in (OnParameters, OnGradients):
        check(kind(), FSDPStrategy(auto_wrap_policy=set()))
    with pytest.raises(MisconfigurationException, match=r"auto_wrap_policy=set\(\)"):
        fit(OnParameters(), "fsdp", 2)


@ranks(2)
def test_a_unit_that_is_unfrozen_later_under_mixed_precision():
    class Thawing(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.blocks[0].requires_grad_(batch_idx > 0)

    model = Thawing()
    model.blocks[0].requires_grad_(False)
    fit(model, FSDPStrategy(mixed_precision=MixedPrecisionPolicy(torch.bfloat16, torch.float32)), 2)
    assert not torch.equal(model.blocks[0].up.weight, Net().blocks[0].up.weight)


class Forked(Net):
    """Even rows of a global batch take one arm and odd rows the other, so two ranks use different parameters."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(7, 1), nn.Linear(7, 1)

    def arm(self, rows, index):
        return ((self.left, self.right)[index](self.hidden(rows)) - rows[:, 5:]).square().mean()

    def loss(self, rows):
        return (self.arm(rows[0::2], 0) + self.arm(rows[1::2], 1)) / 2

    def training_step(self, rows, batch_idx):
        return self.arm(rows, self.global_rank)


@ranks(2)
def test_ranks_that_use_different_parameters():
    check(Forked())
    with pytest.raises(MisconfigurationException, match="ran different sharded units"):
        fit(Forked(), FSDPStrategy(auto_wrap_policy={nn.Linear}), 2, ROWS[:12])


class Skipping(Net):
    """On the second batch rank 1 has no loss, and on the third no rank has."""

    def training_step(self, rows, batch_idx):
        if batch_idx == 2:
            return None
        is_absent = batch_idx == 1 and self.global_rank == 1
        loss = self.loss(rows * float("nan") if is_absent else rows)
        return None if is_absent else loss


@pytest.mark.parametrize("policy", [None, set()])
@ranks(2)
def test_a_rank_without_a_loss_has_no_weight(policy):
    model, reference = Skipping(), Net()
    optimizer = reference.configure_optimizers()
    for rows in (ROWS[:12], ROWS[12:24:2], ROWS[36:48]):
        optimizer.zero_grad()
        reference.loss(rows).backward()
        optimizer.step()
    fit(model, FSDPStrategy(auto_wrap_policy=policy), 2, ROWS[:48])
    assert_same_weights(model, reference.state_dict())


class Leaving(Net):
    def training_step(self, rows, batch_idx):
        return None if batch_idx == 1 and self.global_rank == 1 else self.loss(rows)


@pytest.mark.filterwarnings("ignore:There is a validation_step")
def test_returning_before_the_forward_on_one_rank_is_an_error():
    with pytest.raises(RankError, match="returned on rank 1 without running the model"):
        fit(Leaving(), FSDPStrategy(start_method="forkserver"), 2)


@ranks(2)
def test_hooks_may_call_the_module_and_see_sharded_parameters():
    class Sampling(Net):
        def on_validation_end(self):
            assert all(isinstance(parameter, DTensor) for parameter in self.parameters())

        def on_train_epoch_end(self):
            with torch.no_grad():
                self.samples = self(ROWS), self.hidden(ROWS)
            self.on_validation_end()

    for name in ("fsdp", "fsdp_grad_op"):
        model, trainer = Sampling(), make_trainer(name, 2, val_check_interval=2)
        expected = plain_loop(model)
        trainer.validate(model, [ROWS], verbose=False)
        trainer.fit(model, batches_for(trainer), [ROWS[:2]] * (1 + 2 * trainer.global_rank))
        assert_same_weights(model, expected)
        torch.testing.assert_close(model.samples, (model(ROWS), model.hidden(ROWS)))


@ranks(2)
def test_in_place_operation_on_the_output_of_a_unit():
    class InPlace(Net):
        def hidden(self, rows):
            return self.blocks[0](self.first(rows[None, :, :5]).relu_())[0]

    check(InPlace(), FSDPStrategy(auto_wrap_policy={nn.Linear}))


@ranks(2)
def test_a_layer_can_be_called_outside_its_unit_and_reading_its_weight_there_is_explained():
    class Calling(Net):
        def hidden(self, rows):
            before = self.blocks[1].norm(self.first(rows[:, :5]))  # a unit that has not run yet, and never will
            return self.blocks[0].norm(self.blocks[0](before))

    class Reaching(Net):
        def hidden(self, rows):
            return self.first(rows[:, :5]) * self.blocks[0].norm.weight

    fit(model := Calling(), "fsdp", 2)
    assert_same_weights(model, plain_loop(Calling()))
    with pytest.raises(MisconfigurationException, match="outside the forward pass of its unit"):
        fit(Reaching(), "fsdp", 2)


class Alternating(Net):
    """Two optimizers, each with a forward and backward pass of its own, as in a GAN."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, rows, batch_idx):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(self.loss(rows))
                self.clip_gradients(optimizer, 0.2)
                optimizer.step()

    def configure_optimizers(self):
        parts = [self.first, self.blocks[0]], [self.blocks[1], self.head]
        return [torch.optim.SGD(nn.ModuleList(part).parameters(), 0.1, 0.9, weight_decay=0.1) for part in parts]


@ranks(2)
def test_manual_optimization():
    reference = Alternating()
    optimizers = reference.configure_optimizers()
    for rows in ROWS.split(12):
        for optimizer in optimizers:
            optimizer.zero_grad()
            reference.loss(rows).backward()
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.2)
            optimizer.step()
    for name in ("fsdp", "fsdp_grad_op", "ddp_sharded"):
        model = Alternating()
        fit(model, name, 2)
        assert_same_weights(model, reference.state_dict(), label=name)


@ranks(2)
def test_units_that_configure_model_has_made():
    class OwnUnits(Net):
        def configure_model(self):
            for module in (self.blocks[0], *[self] * self.is_root):
                fully_shard(module)

    for is_root, units in ((False, {"blocks.0"}), (True, {"", "blocks.0"})):
        model = OwnUnits()
        model.is_root = is_root
        assert check(model, reference=Net()).units == units


class Built(Net):
    def configure_model(self):
        if not hasattr(self, "extra"):
            with torch.device("meta"):
                self.extra = nn.Linear(2, 2)


@pytest.mark.filterwarnings("ignore:There is a validation_step")
def test_a_spawned_run_hands_back_whole_state():
    model = Built("adamw")
    expected = plain_loop(model, rows=ROWS[:12])
    trainer = make_trainer(FSDPStrategy(start_method="forkserver", state_dict_type="sharded"), 2)
    trainer.fit(model, torch.utils.data.DataLoader(ROWS[:12], 6))
    assert model.extra.weight.abs().sum() > 0
    assert trainer.optimizers[0].state[model.first.weight]["exp_avg"].shape == (7, 5)
    del model.extra
    assert_same_weights(model, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_orig_params": False}, "use_orig_params=False has no counterpart"),
        ({"backward_prefetch": BackwardPrefetch.BACKWARD_POST}, "backward_prefetch=.* has no counterpart"),
        ({"mixed_precision": MixedPrecision(keep_low_precision_grads=True)}, "keep_low_precision_grads"),
        ({"mixed_precision": "bf16"}, "mixed_precision='bf16' is not valid"),
        ({"forward_prefech": True}, "Did you mean 'forward_prefetch'"),
        ({"sharding_strategy": "FULL"}, "Did you mean 'FULL_SHARD'"),
        ({"state_dict_type": "local"}, "state_dict_type='local' is not known"),
        ({"auto_wrap_policy": "Block"}, "auto_wrap_policy='Block' is not valid"),
        ({"cpu_offload": "yes"}, "cpu_offload='yes' is not valid"),
        ({"ignored_modules": [Block]}, "not classes"),
        ({"device_mesh": (2, 2)}, "needs one dimension"),
        ({"device_mesh": (2, 2), "sharding_strategy": "HYBRID_SHARD"}, "number of ranks, 2"),
        ({"device_id": 0}, "not a device of the accelerator"),
        ({"precision_plugin": L.plugins.MixedPrecision("16-mixed", "cpu")}, "ShardedScaler"),
    ],
)
def test_what_cannot_work_is_refused_before_launch(options, message):
    with pytest.raises(MisconfigurationException, match=message):
        make_trainer(FSDPStrategy(**options), 2)


def test_sharded_checkpoints_refuse_a_plugin_that_writes_from_one_rank():
    class Uploading(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            raise AssertionError

    with pytest.raises(MisconfigurationException, match="Uploading cannot"):
        make_trainer(ModelParallelStrategy(), 2, plugins=[Uploading()])


def test_names():
    assert StrategyRegistry.get("fsdp_spawn").start_method == "spawn"
    assert StrategyRegistry.get("fsdp_cpu_offload").cpu_offload
    assert isinstance(make_trainer("fsdp", 2, precision="bf16-mixed").precision_plugin, FSDPPrecision)


@pytest.mark.parametrize(
    ("name", "computed", "stored"),
    [
        ("32-true", torch.float32, torch.float32),
        ("16-true", torch.float16, torch.float16),
        ("bf16-true", torch.bfloat16, torch.bfloat16),
        ("16-mixed", torch.float16, torch.float32),
        ("bf16-mixed", torch.bfloat16, torch.float32),
    ],
)
def test_precision_plugin(name, computed, stored):
    precision = FSDPPrecision(name, device="cpu")
    config = precision.mixed_precision_config
    assert config.param_dtype == config.buffer_dtype == computed
    assert config.reduce_dtype == (torch.float32 if "mixed" in precision.precision else computed)
    with precision.module_init_context():
        layer = nn.Linear(2, 2)
    assert layer.weight.dtype == precision.convert_module(nn.Linear(2, 2)).weight.dtype == stored
    with precision.forward_context():
        output = layer(precision.convert_input(torch.ones(2)))
    assert (output.dtype, precision.convert_output(output).dtype) == (computed, torch.float32)
    assert bool(precision.state_dict()) == (name == "16-mixed")
