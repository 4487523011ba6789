"""Estimate what each rank holds and sends when a Llama with 70B parameters trains on 512 GPUs of 80 GB.

It needs no GPU and downloads nothing. The real strategy runs two steps on a fake process group, without the arithmetic.
"""

import argparse
import functools

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import fulmen as L
from fulmen.strategies import ModelParallelStrategy

SIZES = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}


class Llama(L.LightningModule):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.lm = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, vocab_size=128256, **SIZES))

    def training_step(self, tokens: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return self.lm(tokens, labels=tokens, use_cache=False).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--devices", type=int, default=512, help="those that no other size takes are data-parallel")
    parser.add_argument("--tensor", type=int, default=8, help="ranks that split a matrix")
    parser.add_argument("--pipeline", type=int, default=4, help="stages")
    parser.add_argument("--context", type=int, default=2, help="ranks that split a sequence")
    parser.add_argument("--layers", type=int, default=80, help="blocks of 0.86B parameters")
    parser.add_argument("--rows", type=int, default=8, help="sequences in a batch of each copy of the model")
    parser.add_argument("--length", type=int, default=16384, help="tokens in a sequence")
    args = parser.parse_args(argv)

    strategy = ModelParallelStrategy(
        "auto", args.tensor, pipeline_parallel_size=args.pipeline, context_parallel_size=args.context
    )
    found = L.estimate(
        functools.partial(Llama, args.layers),
        [torch.zeros(args.rows, args.length, dtype=torch.long)],
        strategy=strategy,
        devices=args.devices,
        memory="80GB",
        rank="each",
        precision="bf16-mixed",
        micro_batch_size=1,
        activation_checkpointing=True,
        gradient_clip_val=1.0,
    )
    print(found)


if __name__ == "__main__":
    main()
