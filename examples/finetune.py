"""Teach a Hugging Face language model to write Python's docstrings, under FSDP, in full or with LoRA.

Stop or kill it at any time. The same command goes on, and ends as if it had never stopped. It then writes a folder that
transformers loads, and generates from that.
"""

import argparse
import ast
import sysconfig
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.loggers import CSVLogger

PROMPT = 'def read_lines(path, encoding=None):\n    """'


class LanguageModel(L.LightningModule):
    save_trained_only = True  # with LoRA, checkpoints leave the frozen base out

    def __init__(self, name: str, lora_rank: int, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        # In float32 whatever the files hold, as bfloat16 would round small updates away.
        self.lm = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32)
        L.load_weights(self.lm, name)
        if lora_rank:
            from peft import LoraConfig, get_peft_model

            self.lm = get_peft_model(self.lm, LoraConfig(r=lora_rank, target_modules="all-linear"))

    def loss_and_tokens(self, batch: dict) -> tuple[torch.Tensor, torch.Tensor]:
        labels = batch["input_ids"][:, 1:].masked_fill(batch["attention_mask"][:, 1:] == 0, -100)
        logits = self.lm(**batch, use_cache=False).logits[:, :-1].float()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), (labels != -100).sum()

    def training_step(self, batch: dict, batch_idx: int) -> dict:
        loss, tokens = self.loss_and_tokens(batch)
        self.log("loss", loss, prog_bar=True)
        return {"loss": loss, "loss_weight": tokens}  # each token counts the same, in whichever batch and rank

    def validation_step(self, batch: dict, batch_idx: int) -> None:
        loss, tokens = self.loss_and_tokens(batch)
        self.log("val_loss", loss, batch_size=tokens, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], self.hparams.lr)


class Docstrings(L.LightningDataModule):
    """Signatures with their docstrings' first lines, from the standard library. Every tenth file is held out."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.eos_token
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-m]*.py"))
        self.held_out = [text for file in files[::10] for text in self.texts_in(file)][:64]
        self.trained_on = [text for file in files if file not in files[::10] for text in self.texts_in(file)]

    def texts_in(self, file: Path) -> list[str]:
        functions = [node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.FunctionDef)]
        return [
            f'def {each.name}({ast.unparse(each.args)}):\n    """{text.splitlines()[0]}"""{self.tokenizer.eos_token}'
            for each in functions
            if (text := ast.get_docstring(each))
        ]

    def encode(self, texts: list[str]) -> dict:
        return dict(self.tokenizer(texts, padding=True, truncation=True, max_length=48, return_tensors="pt"))

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.trained_on, 4, shuffle=True, collate_fn=self.encode)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.held_out, 8, collate_fn=self.encode)


def generate(folder: Path) -> str:
    """With transformers alone."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    tokens = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=24, do_sample=False)
    return tokenizer.decode(tokens[0], skip_special_tokens=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--lora", type=int, default=0, metavar="RANK", help="train only adapters of this rank")
    parser.add_argument("--strategy", default="fsdp")
    parser.add_argument("--devices", default="2")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--out", type=Path, default="lightning_logs")
    args = parser.parse_args(argv)

    L.seed_everything(0)
    logger = CSVLogger(args.out, name="finetune", version=f"lora_{args.lora}" if args.lora else "full")
    trainer = L.Trainer(
        strategy=args.strategy,
        devices=args.devices,
        max_steps=args.steps,
        num_sanity_val_steps=0,
        gradient_clip_val=1.0,
        fused_loss=True,
        skip_padding=True,
        log_every_n_steps=1,
        logger=logger,
        callbacks=[ModelCheckpoint(every_n_train_steps=10, save_top_k=0, save_last=True)],
    )
    with trainer.init_module(empty_init=True):  # no rank ever holds the whole model
        model = LanguageModel(args.model, args.lora, lr=1e-3 if args.lora else 5e-5)
    data = Docstrings(args.model)

    (before,) = trainer.validate(model, data, verbose=False)
    trainer.fit(model, data, ckpt_path="last")
    (after,) = trainer.validate(model, data, verbose=False)

    L.save_weights(model.lm, folder := Path(logger.log_dir, "tuned"), merge=bool(args.lora))
    if trainer.is_global_zero:
        data.tokenizer.save_pretrained(folder)
        print(f"Held-out loss: {before['val_loss']:.3f} before, {after['val_loss']:.3f} after")
        print(f"From {folder}:\n\n{generate(folder)}")


if __name__ == "__main__":
    main()
