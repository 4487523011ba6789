"""Architectures from diffusers. Each learns to predict a target of its input's shape."""

from functools import partial

import diffusers
import torch
import torch.nn.functional as F
from architecture import ROWS, Architecture, classes

HEADS = {"num_attention_heads": 4, "attention_head_dim": 8, "num_layers": 2}
CHANNELS = {"block_out_channels": (16, 32), "norm_num_groups": 4, "layers_per_block": 1}


def latents(step, shape=(4, 8, 8), **conditions):
    batch = {"sample": torch.randn(ROWS, *shape), "target": torch.randn(ROWS, *shape)}
    batch["timestep"] = torch.randint(1000, (ROWS,))
    return batch | {name: torch.randn(ROWS, *size) for name, size in conditions.items()}


def denoising_loss(model, batch, **constants):
    conditions = {name: value for name, value in batch.items() if name not in ("sample", "target")}
    return F.mse_loss(model(batch["sample"], **conditions, **constants).sample, batch["target"])


def flux_loss(model, batch):
    positions = torch.arange(18.0, device=batch["sample"].device)[:, None].expand(-1, 3)
    batch = batch | {"timestep": batch["timestep"] / 1000}
    return denoising_loss(model, batch, txt_ids=positions[:6], img_ids=positions[6:])


def reconstruction_loss(model, batch):
    return F.mse_loss(model(batch["sample"]).sample, batch["sample"])


def dit():
    model = diffusers.DiTTransformer2DModel(**HEADS, in_channels=4, sample_size=8, num_embeds_ada_norm=10)
    for block in model.transformer_blocks:
        block.norm1.emb.class_embedder.dropout_prob = 0.0
    return model


def pixart():
    sizes = {"cross_attention_dim": 32, "caption_channels": 12, "use_additional_conditions": False}
    return diffusers.PixArtTransformer2DModel(**HEADS, **sizes, in_channels=4, out_channels=4, sample_size=8)


def sd3():
    sizes = {"joint_attention_dim": 12, "caption_projection_dim": 32, "pooled_projection_dim": 10}
    return diffusers.SD3Transformer2DModel(**HEADS, **sizes, in_channels=4, out_channels=4, sample_size=8)


def flux():
    sizes = {"joint_attention_dim": 12, "pooled_projection_dim": 10, "axes_dims_rope": (2, 2, 4)}
    return diffusers.FluxTransformer2DModel(**HEADS, **sizes, in_channels=4, num_single_layers=2)


def conditional_unet():
    down = ("CrossAttnDownBlock2D", "DownBlock2D")
    up = ("UpBlock2D", "CrossAttnUpBlock2D")
    sizes = {"cross_attention_dim": 12, "attention_head_dim": 4, "sample_size": 8}
    return diffusers.UNet2DConditionModel(**CHANNELS, **sizes, down_block_types=down, up_block_types=up)


def autoencoder():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return diffusers.AutoencoderKL(**CHANNELS, **blocks, in_channels=4, out_channels=4)


TEXT = {"encoder_hidden_states": (6, 12)}
POOLED_TEXT = TEXT | {"pooled_projections": (10,)}

ARCHITECTURES = [
    Architecture("dit", "diffusion", dit, lambda step: latents(step) | {"class_labels": classes()}, denoising_loss),
    Architecture("pixart", "diffusion", pixart, partial(latents, **TEXT), denoising_loss),
    Architecture("sd3", "diffusion", sd3, partial(latents, **POOLED_TEXT), denoising_loss),
    Architecture("flux", "diffusion", flux, partial(latents, shape=(12, 4), **POOLED_TEXT), flux_loss),
    Architecture("unet", "diffusion", conditional_unet, partial(latents, **TEXT), denoising_loss),
    Architecture("vae", "diffusion", autoencoder, latents, reconstruction_loss),
]
