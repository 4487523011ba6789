"""`forward_backward`, and a model that is split, in a loop of the user's."""

import pytest
import torch
from fabric_kit import assert_close
from split_kit import NAMES, Tuned, in_ranks, make_batches, on, plain_loop, share, strategy_for

import fulmen as L
from fulmen.errors import MisconfigurationException


def tokens(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def set_up(name, devices, accelerator="cpu", seed=0, **flags):
    fabric = L.Fabric(accelerator=accelerator, strategy=strategy_for(name), devices=devices, **flags)
    fabric.launch()
    tuned = Tuned("qwen3", adam=True, seed=seed)
    return fabric, *fabric.setup(tuned.lm, tuned.configure_optimizers())


def train(fabric, model, optimizer, batches, size=None):
    losses = []
    for batch in fabric.to_device(share(fabric.strategy, batches)):
        losses.append(fabric.forward_backward(model, lambda piece: model(**piece).loss, batch, size, tokens).item())
        fabric.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step()
        optimizer.zero_grad()
    return losses


def test_micro_batches_in_one_process():
    expected, losses = plain_loop(Tuned("qwen3", adam=True), clip=0.5)
    for size in (None, 3):
        fabric, model, optimizer = set_up("auto", 1)
        assert train(fabric, model, optimizer, make_batches(), size) == pytest.approx(losses, abs=1e-5)
        assert_close(model, expected.lm)
    batch = make_batches()[0]
    loss = fabric.forward_backward(model, lambda piece: model(**piece).loss, batch, 2)  # by its tokens, without `weigh`
    assert loss.item() == pytest.approx(model(**batch).loss.item())
    with pytest.raises(MisconfigurationException, match=r"loss_fn returned a tensor of the shape \(8, 11, 37\)"):
        fabric.forward_backward(model, lambda piece: model(**piece).logits, batch)
    with pytest.raises(MisconfigurationException, match="micro_batch_size=0"):
        fabric.forward_backward(model, lambda piece: model(**piece).loss, batch, 0)


@on(2, long="cpu")
@in_ranks(2)
def test_one_loop_under_each_name_and_a_checkpoint_from_one_to_the_next(accelerator):
    batches = make_batches(5, pads=False)
    expected, losses = plain_loop(Tuned("qwen3", adam=True), batches, clip=0.5)
    for step, name in enumerate((*NAMES, "fsdp", "ddp")):
        fabric, model, optimizer = set_up(name, 2, accelerator, seed=step)
        if step:
            fabric.load(f"{step}.ckpt", {"model": model, "optimizer": optimizer})
        (loss,) = train(fabric, model, optimizer, [batches[step]], 3)
        assert fabric.all_reduce(loss).item() == pytest.approx(losses[step], abs=1e-5)
        fabric.save(f"{step + 1}.ckpt", {"model": model, "optimizer": optimizer})
        if name in NAMES:
            now = plain_loop(Tuned("qwen3", adam=True), batches[: step + 1], clip=0.5)[0].lm
            prompt, how = batches[0]["input_ids"][:, :4], {"max_new_tokens": 3, "do_sample": False}
            assert model.generate(fabric.to_device(prompt), **how).tolist() == now.generate(prompt, **how).tolist()
    assert_close(model, expected.lm)


@pytest.mark.long
@in_ranks(4)
def test_a_sharded_pipeline_with_accumulation():
    batches = make_batches(4, (8,), pads=False)
    expected, _ = plain_loop(Tuned("qwen3", adam=True), batches, accumulate=2)
    for name in ("pd", "pr"):
        fabric, model, optimizer = set_up(name, 4)
        for index, batch in enumerate(share(fabric.strategy, batches)):
            with fabric.no_backward_sync(model, enabled=index == 0):
                fabric.forward_backward(model, lambda piece, model=model: model(**piece).loss / 2, batch)
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        assert_close(model, expected.lm, label=name)


@in_ranks(2)
def test_plain_backward_works_but_for_a_pipeline():
    expected, _ = plain_loop(Tuned("qwen3", adam=True), make_batches(1))
    for name in NAMES:
        fabric, model, optimizer = set_up(name, 2)
        loss = model(**make_batches(1)[0]).loss
        if name == "pipeline_parallel":
            with pytest.raises(MisconfigurationException, match="forward_backward"):
                fabric.backward(loss)
            continue
        fabric.backward(loss)
        optimizer.step()
        assert_close(model, expected.lm, label=name)


@in_ranks(2)
def test_the_stages_of_a_pipeline_draw_the_same_numbers_before_the_model():
    fabric, model, _ = set_up("pipeline_parallel", 2)
    drawn = []

    def loss_fn(piece):
        drawn.append(torch.rand(()).item())
        return model(**piece).loss

    fabric.forward_backward(model, loss_fn, make_batches(1, pads=False)[0], 2)
    assert len(set(drawn)) == 5 and fabric.strategy.ranks.all_gather_object(drawn) == [drawn, drawn]
