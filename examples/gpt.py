"""Train a small byte-level GPT on real text, load its checkpoint, and let it write.

python examples/gpt.py --text notes.txt --strategy fsdp --devices 2 --precision bf16-mixed
python examples/gpt.py --cuda-graph --compile

SIGTERM or Ctrl-C saves the run, and the same command with --resume goes on from there.
"""

import argparse
import sysconfig
from pathlib import Path
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.loggers import CSVLogger


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class GPT(L.LightningModule):
    # For strategy="tensor_parallel". `qkv` packs three matrices and `heads` is fixed, so attention gets them whole.
    tensor_parallel_plan: ClassVar = {
        "blocks.*.qkv": "colwise_gather_output",
        "blocks.*.mix": "rowwise_split_input",
        "blocks.*.mlp.0": "colwise",
        "blocks.*.mlp.2": "rowwise",
    }

    def __init__(self, width: int = 96, layers: int = 2, heads: int = 4, context: int = 64, lr: float = 6e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        places = torch.arange(text.shape[1], device=text.device)
        return self.head(self.blocks(self.tokens(text) + self.positions(places)))

    def loss(self, batch: list[torch.Tensor]) -> torch.Tensor:
        text = batch[0].long()
        return F.cross_entropy(self(text[:, :-1]).flatten(0, 1).float(), text[:, 1:].flatten())

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        loss = self.loss(batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[torch.Tensor], batch_idx: int) -> None:
        self.log("val_loss", self.loss(batch), prog_bar=True)

    def on_validation_end(self) -> None:
        if not self.trainer.sanity_checking:
            self.print(f"step {self.global_step}: validation loss {self.trainer.callback_metrics['val_loss']:.3f}")

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr, betas=(0.9, 0.95))
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1 - step / steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    @torch.no_grad()
    def write(self, prompt: str, length: int, temperature: float = 0.6) -> str:
        text = list(prompt.encode())
        for _ in range(length):
            logits = self(torch.tensor([text[-self.hparams.context :]], device=self.device))[0, -1]
            text.append(int(torch.multinomial((logits / temperature).softmax(0), 1)))
        return bytes(text).decode(errors="replace")


class Text(L.LightningDataModule):
    """A file, or the text files of a folder, cut into windows. Every twentieth window is held out."""

    def __init__(
        self, path: str | None = None, context: int = 64, batch_size: int = 32, most_bytes: int = 8_000_000
    ) -> None:
        super().__init__()
        self.path, self.context, self.batch_size, self.most_bytes = path, context, batch_size, most_bytes

    def setup(self, stage: str) -> None:
        if self.path is None:
            files = Path(sysconfig.get_path("stdlib")).glob("*.py")
        else:
            files = Path(self.path).rglob("*") if Path(self.path).is_dir() else [Path(self.path)]
        text = bytearray()
        for file in sorted(files):
            if file.is_file() and len(text) < self.most_bytes and b"\0" not in (content := file.read_bytes()):
                text += content
        if len(text) < (least := 40 * (self.context + 1)):
            raise ValueError(f"{self.path} has {len(text)} bytes of text. Give a file or folder with at least {least}.")
        windows = torch.frombuffer(text, dtype=torch.uint8).unfold(0, self.context + 1, self.context + 1)
        is_held_out = torch.arange(len(windows)) % 20 == 0
        self.training_windows, self.held_out_windows = windows[~is_held_out], windows[is_held_out]

    def train_dataloader(self) -> DataLoader:
        return DataLoader(TensorDataset(self.training_windows), self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        spread = max(len(self.held_out_windows) // 512, 1)
        return DataLoader(TensorDataset(self.held_out_windows[::spread]), self.batch_size)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--text", help="a file or folder; by default the source of Python's standard library")
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--devices", default="1")
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--cuda-graph", action="store_true", help="replay each step as one CUDA graph; needs a GPU")
    parser.add_argument("--compile", action="store_true", help="run the steps under torch.compile")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--resume", action="store_true", help="go on from the newest checkpoint in the folder of --out")
    parser.add_argument("--out", default="lightning_logs", help="the folder for logs and checkpoints")
    args = parser.parse_args(argv)

    L.seed_everything(0)
    best = ModelCheckpoint(monitor="val_loss")
    trainer = L.Trainer(
        strategy=args.strategy,
        devices=args.devices,
        precision=args.precision,
        cuda_graph=args.cuda_graph,
        compile=args.compile,
        max_steps=args.steps,
        val_check_interval=max(args.steps // 5, 1),
        log_every_n_steps=min(args.steps, 50),
        check_val_every_n_epoch=None,
        gradient_clip_val=1.0,
        logger=CSVLogger(args.out, name="gpt"),
        callbacks=[best],
    )
    trainer.fit(GPT(), Text(args.text), ckpt_path="last" if args.resume else None)
    if trainer.is_global_zero:
        print(f"\nA sample from {best.best_model_path}:\n")
        print(GPT.load_from_checkpoint(best.best_model_path).write("def " if args.text is None else "The ", 300))


if __name__ == "__main__":
    main()
