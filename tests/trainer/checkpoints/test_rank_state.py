"""A checkpoint holds what differs between the ranks, and grows with them by nothing else."""

import os

import kit
import torch
from strategy_kit import ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.plugins import TorchCheckpointIO
from fulmen.strategies import DDPStrategy


class SaveAfter(L.callbacks.Checkpoint):
    def __init__(self, batches):
        self.batches = batches

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx + 1 == self.batches:
            trainer.save_checkpoint("saved.ckpt")


def unbroken_and_resumed(kind, strategy, data, saved_after, **flags):
    for start in (None, "saved.ckpt"):
        trainer = kit.trainer(strategy=strategy(), devices=2, callbacks=[SaveAfter(saved_after)], **flags)
        trainer.fit(model := kind(), kit.batches(*data[trainer.global_rank]), ckpt_path=start)
        yield model


class Experts(kit.OneWeight):
    def __init__(self):
        super().__init__()
        self.other = nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return ((self.other if batch_idx else self.w) * batch).mean()


@ranks(2)
def test_an_expert_that_was_used_only_before_the_save_is_averaged():
    strategy = lambda: DDPStrategy(find_unused_parameters=True)  # noqa: E731
    models = unbroken_and_resumed(Experts, strategy, [[3, 1], [5, 1]], 1, accumulate_grad_batches=2)
    assert [model.applied for model in models] == [2.0, 2.0]


class Noted(kit.OneWeight):
    def __init__(self):
        super().__init__()
        self.after_steps = []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.after_steps.append(self.applied)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0, momentum=0.5)


@ranks(2)
def test_local_sgd_keeps_its_rhythm_and_each_ranks_weights():
    kit.trainer(strategy="ddp", devices=2).strategy.setup_environment()

    def strategy():
        state = PostLocalSGDState(None, None, start_localSGD_iter=1, post_local_gradient_allreduce=False)
        return DDPStrategy(ddp_comm_state=state, ddp_comm_hook=post_localSGD_hook, model_averaging_period=3)

    unbroken, resumed = unbroken_and_resumed(Noted, strategy, [[1] * 9, [3] * 9], 4)
    assert resumed.after_steps == unbroken.after_steps[4:]
    of_ranks = unbroken.trainer.strategy.ranks.all_gather_object(unbroken.after_steps)
    assert [step for step, (one, other) in enumerate(zip(*of_ranks, strict=True)) if one == other] == [0, 1, 4, 7]


class Running(kit.OneWeight):
    """Its loss depends on a buffer that each rank has filled by itself."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return self.w * self.total.add_(batch.sum()).clone()


@ranks(2)
def test_each_ranks_buffers_come_back():
    for strategy, window in ((lambda: DDPStrategy(broadcast_buffers=False), 1), (lambda: "fsdp", 1), (DDPStrategy, 2)):
        data = [[1, 2, 3, 4], [10, 20, 30, 40]]
        unbroken, resumed = unbroken_and_resumed(Running, strategy, data, 1, accumulate_grad_batches=window)
        kit.assert_same_weights(resumed, unbroken)


class Wide(L.LightningModule):
    automatic_optimization = False

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(250_000))

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.weight.sum() * batch.sum())
        self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_neither_gradients_nor_used_samples_are_stored_for_each_rank():
    sizes = []
    for count in (2, 4):
        L.seed_everything(0)
        trainer = kit.on_ranks(count, callbacks=[SaveAfter(2)], max_steps=2)
        trainer.fit(Wide(), DataLoader(range(2_000_000), 4, shuffle=True))
        sizes.append(os.path.getsize("saved.ckpt"))
    assert sizes[1] - sizes[0] < 2 * 10_000


def test_a_resume_loads_the_checkpoint_once():
    class Counting(TorchCheckpointIO):
        loads = 0

        def load_checkpoint(self, *args, **kwargs):
            self.loads += 1
            return super().load_checkpoint(*args, **kwargs)

    class Doubling(kit.OneWeight):
        epochs = ()

        def on_train_epoch_start(self):
            self.w.data += 100
            self.epochs = [*self.epochs, self.current_epoch]

        def on_save_checkpoint(self, checkpoint):
            checkpoint["epochs"] = self.epochs

        def on_load_checkpoint(self, checkpoint):
            self.epochs = checkpoint.pop("epochs")

    kit.trainer(callbacks=[SaveAfter(1)]).fit(Doubling(), kit.batches(1, 2))
    kit.trainer(plugins=(io := Counting())).fit(model := Doubling(), kit.batches(1, 2), ckpt_path="saved.ckpt")
    assert (io.loads, model.applied, model.epochs) == (1, -97.0, [0])
