"""An asynchronous save copies into memory that was reserved for it, or that the save before has used."""

import kit
import pytest
import torch
from strategy_kit import Net, fit, ranks

from fulmen.integrations.dtensor import local_part
from fulmen.plugins import AsyncCheckpointIO
from fulmen.plugins.io.snapshots import HostBuffers, layout_of
from fulmen.utils.nesting import tensors_by_place


def addresses(data):
    return {local_part(tensor).data_ptr() for _, tensor in tensors_by_place(data) if tensor.ndim}


def test_a_snapshot_keeps_values_strides_and_ties_in_the_reserved_memory():
    images = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    state = {"images": images, "tied": images.detach(), "rows": [torch.randn(3, 2).t(), torch.arange(6)[::2]]}
    (buffers := HostBuffers()).reserve(list(map(layout_of, [images, torch.ones(9), *state["rows"]])))
    reserved = addresses(buffers._buffers)
    for _ in range(2):
        snapshot = buffers.snapshot(state | {"sparse": torch.eye(2).to_sparse()})
        assert torch.equal(snapshot.pop("sparse").to_dense(), torch.eye(2))
        torch.testing.assert_close(snapshot, state, rtol=0, atol=0)
        assert snapshot["tied"] is snapshot["images"] and snapshot["images"].stride() == images.stride()
        assert snapshot["rows"][0].stride() == (1, 2)
        assert addresses(snapshot) == addresses(buffers._buffers) < reserved
        images.add_(1)


class Watched(AsyncCheckpointIO):
    was_asked = False

    def reserve(self, tensors):
        self.was_asked = True
        super().reserve(tensors)

    def write_later(self, checkpoint, write):
        self.wait()
        self.held = list(self._buffers._buffers)  # so that no address is given out again
        self.reserved = addresses(self.held)
        super().write_later(checkpoint, lambda snapshot: (setattr(self, "snapshot", snapshot), write(snapshot)))

    @property
    def used(self):
        return addresses([self.snapshot["state_dict"], self.snapshot["optimizer_states"]])


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_first_save_finds_memory_for_trained_weights_and_their_state(accelerator):
    (model := kit.Regression()).net[0].weight.requires_grad_(False)
    kit.trainer(plugins=(plugin := Watched()), enable_checkpointing=True, accelerator=accelerator, devices=1).fit(model)
    assert plugin.used - plugin.reserved == addresses(plugin.snapshot["state_dict"]["net.0.weight"])
    assert plugin.reserved < plugin.used


@ranks(2)
def test_only_ranks_that_write_reserve_memory():
    for strategy in ("ddp", "fsdp", "fsdp_shards"):
        plugin = Watched()
        trainer = fit(Net("adamw"), strategy, 2, plugins=[plugin], enable_checkpointing=True, limit_val_batches=0)
        writes = trainer.is_global_zero or strategy == "fsdp_shards"
        assert plugin.was_asked == writes
        assert not writes or plugin.used == plugin.reserved
