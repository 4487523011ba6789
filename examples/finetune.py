"""Fine-tune a Hugging Face language model on Python's docstrings under FSDP.

Stop it with Ctrl-C or SIGTERM at any time. The same command goes on, and ends as if it had never stopped.
"""

import argparse
import ast
import sysconfig
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.loggers import CSVLogger


class LanguageModel(L.LightningModule):
    def __init__(self, name: str, lr: float = 5e-5) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = AutoModelForCausalLM.from_pretrained(name, use_cache=False).train()

    def loss_and_tokens(self, batch: dict) -> tuple[torch.Tensor, torch.Tensor]:
        labels = batch["input_ids"][:, 1:].masked_fill(batch["attention_mask"][:, 1:] == 0, -100)
        logits = self.model(**batch).logits[:, :-1].float()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), (labels != -100).sum()

    def training_step(self, batch: dict, batch_idx: int) -> dict:
        loss, tokens = self.loss_and_tokens(batch)
        self.log("loss", loss, prog_bar=True)
        return {"loss": loss, "loss_weight": tokens}  # each token counts the same, in whichever batch and rank

    def validation_step(self, batch: dict, batch_idx: int) -> None:
        loss, tokens = self.loss_and_tokens(batch)
        self.log("val_loss", loss, batch_size=tokens, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


class Docstrings(L.LightningDataModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.eos_token

    def setup(self, stage: str) -> None:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-c]*.py"))
        nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
        self.texts = [text for node in nodes if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node))]

    def encode(self, texts: list[str]) -> dict:
        return dict(self.tokenizer(texts, padding=True, truncation=True, max_length=48, return_tensors="pt"))

    def train_dataloader(self) -> DataLoader:
        texts = [text for index, text in enumerate(self.texts) if index % 30]
        return DataLoader(texts, 4, shuffle=True, collate_fn=self.encode)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.texts[::30], 4, collate_fn=self.encode)


def main(argv: list[str] | None = None) -> L.Trainer:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--strategy", default="fsdp")
    parser.add_argument("--devices", default="2")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out", default="lightning_logs")
    args = parser.parse_args(argv)

    L.seed_everything(0)
    trainer = L.Trainer(
        strategy=args.strategy,
        devices=args.devices,
        max_steps=args.steps,
        accumulate_grad_batches=2,
        val_check_interval=10,
        log_every_n_steps=1,
        logger=CSVLogger(args.out, name="finetune", version=0),
        callbacks=[ModelCheckpoint(every_n_train_steps=10, save_top_k=0, save_last=True)],
    )
    trainer.fit(LanguageModel(args.model), Docstrings(args.model), ckpt_path="last")
    return trainer


if __name__ == "__main__":
    main()
