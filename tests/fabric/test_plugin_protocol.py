"""Precision plugins and strategies, called directly as users of Fabric do."""

import pytest
import torch
from fabric_kit import Model, assert_close, both_accelerators, fabric_for, loss_of, own_rows, sgd, weights
from strategy_kit import ROWS, ranks
from torch import nn

import fulmen as L
from fulmen.plugins import DoublePrecision, FSDPPrecision, HalfPrecision, MixedPrecision, Precision
from fulmen.strategies import DataParallelStrategy, SingleDeviceStrategy

SINGLE, DOUBLE, HALF, BRAIN = torch.float32, torch.float64, torch.float16, torch.bfloat16


@pytest.mark.parametrize(
    ("make", "stored", "computed"),
    [
        (Precision, SINGLE, SINGLE),
        (DoublePrecision, DOUBLE, DOUBLE),
        (lambda: HalfPrecision("bf16-true"), BRAIN, BRAIN),
        (lambda: MixedPrecision("bf16-mixed", "cpu"), SINGLE, BRAIN),
        (lambda: MixedPrecision("16-mixed", "cpu"), SINGLE, HALF),
        (lambda: FSDPPrecision("32-true", device="cpu"), SINGLE, SINGLE),
        (lambda: FSDPPrecision("16-true", device="cpu"), HALF, HALF),
        (lambda: FSDPPrecision("bf16-mixed", device="cpu"), SINGLE, BRAIN),
        (lambda: FSDPPrecision("16-mixed", device="cpu"), SINGLE, HALF),
    ],
)
def test_a_precision_plugin_takes_a_step_by_itself(make, stored, computed):
    plugin = make()
    with plugin.tensor_init_context():
        assert torch.zeros(1).dtype == stored
    with plugin.module_init_context():
        assert nn.Linear(1, 1).weight.dtype == stored
    layer = plugin.convert_module(nn.Linear(2, 1, bias=False))
    nn.init.zeros_(layer.weight)
    inputs = plugin.convert_input({"x": [torch.tensor([[0.25, 0.5]])], "ids": torch.arange(2)})
    assert (inputs["x"][0].dtype, inputs["ids"].dtype) == (computed, torch.int64)
    with plugin.forward_context():
        output = layer(inputs["x"][0])
    assert (output.dtype, plugin.convert_output((output,))[0].dtype) == (computed, SINGLE)

    optimizer = torch.optim.SGD(layer.parameters(), 1.0)
    plugin.backward(plugin.convert_output(output).sum() / 4, layer)
    plugin.unscale_gradients(optimizer)
    assert layer.weight.grad.tolist() == [[0.0625, 0.125]]
    plugin.optimizer_step(optimizer)
    assert layer.weight.tolist() == [[-0.0625, -0.125]]
    (fresh := make()).load_state_dict(plugin.state_dict())
    assert fresh.state_dict() == plugin.state_dict() and bool(plugin.state_dict()) == (plugin.precision == "16-mixed")


def test_a_plugin_written_for_lightnings_fabric_is_called():
    calls = []

    class Own(Precision):
        def pre_backward(self, tensor, module):
            calls.append("pre")

        def backward(self, tensor, model, *args, **kwargs):
            calls.append((model, kwargs))
            super().backward(tensor, model, *args, **kwargs)

        def optimizer_step(self, optimizer, **kwargs):
            calls.append(kwargs)
            return optimizer.step(**kwargs)

    fabric, original = L.Fabric(strategy=SingleDeviceStrategy("cpu", precision=Own())), Model()
    model, optimizer = fabric.setup(original, sgd(original))
    fabric.backward(loss_of(model, ROWS), None, True, model=model)
    optimizer.step()
    assert calls == ["pre", (original, {"gradient": None, "retain_graph": True}), {}]


def check_strategy(strategy, rows):
    expected, module = Model(), Model(seed=1)
    strategy.module_to_device(module)
    wrapper = strategy.setup_module(module)
    strategy.load_module_state_dict(wrapper, weights(expected))
    loss = loss_of(wrapper, strategy.batch_to_device(rows))
    loss.backward()
    (reference := loss_of(expected, ROWS)).backward()
    torch.testing.assert_close(strategy.all_reduce(loss).cpu(), reference)
    state = strategy.get_module_state_dict(wrapper)
    assert state.keys() == expected.state_dict().keys()
    sgd(expected).step()
    sgd(module).step()
    assert_close(module, expected)


@both_accelerators
def test_data_parallel_by_itself(accelerator):
    devices = [torch.device("cuda", index) if accelerator == "cuda" else torch.device("cpu") for index in range(2)]
    check_strategy(DataParallelStrategy(parallel_devices=devices), ROWS)


@ranks(2)
def test_parallel_strategies_by_themselves():
    for name in ("ddp", "fsdp", "model_parallel"):
        fabric = fabric_for(name)
        fabric.launch()
        check_strategy(fabric.strategy, own_rows(fabric, ROWS))
