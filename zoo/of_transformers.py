"""Architectures from transformers, each with its own config made small."""

from functools import partial

import torch
import transformers
from architecture import ROWS, VOCABULARY, Architecture, classes, own_loss, pixels, text

WIDTH = 32

# A config gets those of these that it knows.
SMALL = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "embedding_size", "word_embed_proj_dim"), WIDTH),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "hidden_dim", "n_inner", "intermediate_size_mlp"), 48),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 48),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("head_dim", "d_kv"), 8),
    **dict.fromkeys(("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions"), 32),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(("vocab_size", "decoder_vocab_size"), VOCABULARY),
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.1,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "image_size": 16,
    "patch_size": 4,
}
RANDOM = ("dropout", "pdrop", "layerdrop", "drop_path", "jitter", "mask_time_prob")


def small_options(model_type, **options):
    defaults = transformers.AutoConfig.for_model(model_type).to_dict()
    small = {name: value for name, value in SMALL.items() if name in defaults}
    for name, value in defaults.items():
        if isinstance(value, float) and any(word in name for word in RANDOM):
            small[name] = 0.0
    return small | options


def build(auto_class, model_type, options):
    config = transformers.AutoConfig.for_model(model_type, **small_options(model_type, **options))
    return getattr(transformers, auto_class).from_config(config)


def entry(kind, auto_class, make_batch, model_type, name=None, loss=own_loss, has_experts=False, **options):
    make_model = partial(build, auto_class, model_type, options)
    return Architecture(name or model_type, kind, make_model, make_batch, loss, has_experts)


def translation(step):
    return text(step) | {"labels": text(step, length=9)["labels"]}


def images(step, size=16):
    return {"pixel_values": pixels(size), "labels": classes()}


def pairs(step):
    words = text(step)
    return {"input_ids": words["input_ids"], "attention_mask": words["attention_mask"], "pixel_values": pixels()}


def contrastive_loss(model, batch):
    return model(**batch, return_loss=True).loss


def captions(step, image_tokens):
    batch = text(step, length=14)
    batch["input_ids"][:, 1 : 1 + image_tokens] = IMAGE_TOKEN
    batch["labels"][:, : 1 + image_tokens] = -100
    return batch | {"pixel_values": pixels(8)}


def spectrograms(step):
    return {"input_features": torch.randn(ROWS, 8, 24), "labels": text(step, length=9)["labels"]}


def waveforms(step):
    return {"input_values": torch.randn(ROWS, 200 + 16 * step), "labels": torch.randint(3, VOCABULARY, (ROWS, 4))}


decoder = partial(entry, "decoder", "AutoModelForCausalLM", text)
mixture = partial(entry, "mixture of experts", "AutoModelForCausalLM", text, has_experts=True)
hybrid = partial(entry, "state space or hybrid", "AutoModelForCausalLM", text)
encoder = partial(entry, "encoder", "AutoModelForMaskedLM", text)
translator = partial(entry, "encoder-decoder", "AutoModelForSeq2SeqLM", translation)
classifier = partial(entry, "vision", "AutoModelForImageClassification", images)
captioner = partial(entry, "multimodal", "AutoModelForImageTextToText")

IMAGE_TOKEN = VOCABULARY - 1
LATENT_ATTENTION = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
LATENT_ATTENTION |= {"v_head_dim": 8, "head_dim": 4, "num_key_value_heads": 4}
LINEAR_ATTENTION = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
LINEAR_ATTENTION |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
MAMBA_LAYERS = {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False, "mamba_d_state": 4}
SPARSE_LAYERS = {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "decoder_start_token_id": 1}
CONVOLUTIONS = {"conv_dim": (16, 16), "conv_stride": (4, 2), "conv_kernel": (8, 4), "num_conv_pos_embeddings": 4}
CONVOLUTIONS |= {"num_conv_pos_embedding_groups": 2, "ctc_loss_reduction": "mean"}

ARCHITECTURES = [
    decoder("llama"),
    decoder("llama", "smollm2", num_attention_heads=9, num_key_value_heads=3, hidden_size=36, head_dim=4),
    decoder("mistral", sliding_window=5),
    decoder("qwen2"),
    decoder("qwen3", tie_word_embeddings=True),
    decoder("gemma", num_key_value_heads=1),
    decoder("gemma2", sliding_window=5),
    decoder("gemma3_text", sliding_window=5),
    decoder("phi"),
    decoder("phi3"),
    decoder("glm4"),
    decoder("olmo2"),
    decoder("cohere"),
    decoder("granite"),
    decoder("stablelm"),
    decoder("starcoder2"),
    decoder("gpt2"),
    decoder("gpt_neox"),
    decoder("gpt_bigcode", num_key_value_heads=1),
    decoder("gptj", rotary_dim=4),
    decoder("opt"),
    decoder("bloom"),
    decoder("falcon", ffn_hidden_size=48),
    mixture("mixtral"),
    mixture("qwen2_moe"),
    mixture("qwen3_moe"),
    mixture("olmoe"),
    mixture("phimoe", num_local_experts=6, loss=lambda model, batch: model.eval()(**batch).loss),  # its router draws
    mixture("granitemoe"),
    mixture("glm4_moe", head_dim=8),
    mixture("deepseek_v3", **LATENT_ATTENTION),
    mixture("gpt_oss", sliding_window=5),
    mixture("llama4_text", num_experts_per_tok=1),
    hybrid("qwen3_next", has_experts=True, **LINEAR_ATTENTION),
    hybrid("jamba", has_experts=True, **MAMBA_LAYERS),
    hybrid("mamba", state_size=4),
    hybrid("mamba2", state_size=4, num_heads=8, n_groups=2, chunk_size=8),
    hybrid("lfm2", layer_types=["conv", "full_attention"], block_multiple_of=8),
    encoder("bert"),
    encoder("roberta"),
    encoder("distilbert"),
    encoder("electra"),
    encoder("modernbert", local_attention=6, cls_token_id=1, sep_token_id=2),
    encoder("deberta-v2", relative_attention=True, pos_att_type=["p2c", "c2p"]),
    encoder("mpnet"),
    encoder("albert"),
    translator("t5", decoder_start_token_id=1),
    translator("bart"),
    translator("marian"),
    translator("switch_transformers", has_experts=True, **SPARSE_LAYERS),
    classifier("vit"),
    classifier("dinov2"),
    classifier("beit"),
    classifier("swin", embed_dim=16, depths=[2, 2], num_heads=[2, 4], window_size=2, patch_size=2, num_layers=2),
    classifier("convnext", hidden_sizes=[8, 16], depths=[2, 2], num_stages=2),
    classifier("resnet", embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2]),
    *(
        entry(
            "multimodal",
            "AutoModel",
            pairs,
            name,
            loss=contrastive_loss,
            text_config=SMALL | options,
            vision_config=small_options(f"{name}_vision_model"),
        )
        for name, options in (("clip", {}), ("siglip", {"projection_size": WIDTH}))
    ),
    captioner(
        partial(captions, image_tokens=4),
        "llava",
        text_config=small_options("llama"),
        vision_config=small_options("clip_vision_model", image_size=8),
        image_token_index=IMAGE_TOKEN,
    ),
    captioner(
        partial(captions, image_tokens=4),
        "gemma3",
        text_config=small_options("gemma3_text"),
        vision_config=small_options("siglip_vision_model", image_size=8, vision_use_head=False),
        image_token_index=IMAGE_TOKEN,
        mm_tokens_per_image=4,
        loss=lambda model, batch: model(**batch, token_type_ids=(batch["input_ids"] == IMAGE_TOKEN).long()).loss,
    ),
    entry("speech", "AutoModelForSpeechSeq2Seq", spectrograms, "whisper", num_mel_bins=8, max_source_positions=12),
    entry("speech", "AutoModelForCTC", waveforms, "wav2vec2", **CONVOLUTIONS),
]
