"""A hand-written training loop on Fabric. Stop it at any moment: the next start goes on with the same bits.

python examples/own_loop.py
python examples/own_loop.py --strategy fsdp --devices 2 --precision bf16-mixed
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L
from fulmen.loggers import CSVLogger


def spirals(count, seed):
    """Points on three arms, each labelled with its arm."""
    generator = torch.Generator().manual_seed(seed)
    arm, radius = torch.arange(count) % 3, torch.rand(count, generator=generator)
    angle = arm * 2 * torch.pi / 3 + 5 * radius + 0.2 * torch.randn(count, generator=generator)
    return TensorDataset(radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), arm)


def build_model():
    blocks = (nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Dropout(0.05)) for _ in range(3))
    return nn.Sequential(nn.Linear(2, 64), nn.Sequential(*blocks), nn.Linear(64, 3))


@torch.no_grad()
def accuracy(fabric, model, loader):
    model.eval()
    hits = torch.cat([model(points).argmax(1) == arms for points, arms in loader])
    model.train()
    return fabric.all_reduce(hits.float().mean()).item()


def train(fabric, options):
    fabric.seed_everything(0)
    model = fabric.setup(build_model())
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), 5e-3))
    loader, held_out = fabric.setup_dataloaders(
        DataLoader(spirals(3000, seed=0), 120 // fabric.world_size, shuffle=True), DataLoader(spirals(600, seed=1), 100)
    )

    path = options.folder / "last.ckpt"
    state = {"model": model, "optimizer": optimizer, "loader": loader, "random": fabric.random_state, "step": 0}
    if path.exists():
        fabric.load(path, state)

    while state["step"] < options.steps:
        for points, arms in loader:
            loss = F.cross_entropy(model(points), arms)
            fabric.backward(loss)
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()
            state["step"] += 1
            if state["step"] % 20 == 0 or state["step"] == options.steps:
                fabric.log("loss", loss, state["step"])
                fabric.save(path, state)
            if state["step"] == options.steps:
                break
    fabric.print(f"Held-out accuracy after {state['step']} steps: {accuracy(fabric, model, held_out):.3f}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--folder", type=Path, default=Path("runs/own_loop"))
    options = parser.parse_args(arguments)
    fabric = L.Fabric(
        strategy=options.strategy,
        devices=options.devices,
        precision=options.precision,
        loggers=CSVLogger(options.folder, name="logs"),
    )
    fabric.launch(train, options)


if __name__ == "__main__":
    main()
