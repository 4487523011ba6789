"""Pretrained weights on GPUs."""

import pytest
import torch
from gpu_kit import opened_gpus
from safetensors.torch import load_file, save_file
from strategy_kit import Net, batches_for, make_trainer, plain_loop, ranks
from torch import nn

import fulmen as L
from fulmen.strategies import build_strategy


class FrozenBlocks(Net):
    save_trained_only = True

    def __init__(self, seed=0):
        super().__init__(seed=seed)
        self.blocks.requires_grad_(False)


@pytest.mark.gpu(count=2)
@ranks(2)
def test_weights_go_in_resume_without_their_base_and_come_out():
    source = f"{make_trainer('ddp', 2).global_rank}.safetensors"
    save_file(Net(seed=1).state_dict(), source)
    for name in ("fsdp", "fsdp_cpu_offload", "ddp"):
        for steps, resumed in ((2, None), (5, "half.ckpt")):
            trainer = make_trainer(name, 2, accelerator="cuda", max_steps=steps)
            with trainer.init_module(empty_init=True):
                model = FrozenBlocks()
            L.load_weights(model, source)
            trainer.fit(model, batches_for(trainer), ckpt_path=resumed)
            trainer.save_checkpoint("half.ckpt")
        assert len(torch.load("half.ckpt")["state_dict"]) == 4
        L.save_weights(model, name)
        torch.testing.assert_close(load_file(f"{name}/model.safetensors"), dict(plain_loop(FrozenBlocks(seed=1))))
    assert opened_gpus() == [trainer.local_rank]


def stack():
    return nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.ReLU()) for _ in range(24)))


@pytest.mark.gpu(count=2)
@ranks(2)
def test_no_gpu_holds_much_more_than_its_share():
    size = 24 * 257 * 256 * 4
    for loads in (True, False):
        (strategy := build_strategy("cuda", "fsdp", 2)).setup_environment()
        L.save_weights(stack(), "source")
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        with strategy.tensor_init_context(empty_init=True):
            model = stack()
        if loads:
            L.load_weights(model, "source")
        strategy.place(model)
        L.save_weights(model, "out")
        share = (torch.cuda.max_memory_allocated() - before) / size
        assert 0.5 <= share < 0.65, loads
        strategy.teardown()
