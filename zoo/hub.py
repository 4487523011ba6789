"""Models of the hub go in empty, train on two ranks, come out, and are used by transformers alone. It downloads 1 GB.

python zoo/hub.py [strategy]
"""

import sys
import tempfile

import torch
import transformers
from checks import QUIET

import fulmen as L

SENTENCE = "The capital of France is [MASK]."


class Tuned(L.LightningModule):
    def __init__(self, name, kind):
        super().__init__()
        self.model = kind.from_config(transformers.AutoConfig.from_pretrained(name), dtype=torch.float32)
        L.load_weights(self.model, name)

    def training_step(self, batch, batch_idx):
        output = self.model(**batch)
        return output.loss if "labels" in batch else output.last_hidden_state.square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-5)


def words():
    ids = torch.randint(1000, 2000, (2, 16))
    return {"input_ids": ids, "labels": ids}


def image():
    return {"pixel_values": torch.randn(2, 3, 56, 56)}


def speech():
    return {"input_features": torch.randn(2, 80, 3000), "labels": torch.randint(1000, (2, 8))}


def fill_mask(model, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return tokenizer.decode(model(**tokenizer(SENTENCE, return_tensors="pt")).logits[0, -3].argmax())


def describe(model, name):
    return model(torch.ones(1, 3, 56, 56)).pooler_output[0, :3].round(decimals=2).tolist()


def transcribe(model, name):
    return model.generate(torch.zeros(1, 80, 3000), language="en", max_new_tokens=4).tolist()


def chat(model, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].size(1) :])


MODELS = [
    ("google-bert/bert-base-uncased", transformers.AutoModelForMaskedLM, words, fill_mask),
    ("facebook/dinov2-small", transformers.AutoModel, image, describe),
    ("openai/whisper-tiny", transformers.AutoModelForSpeechSeq2Seq, speech, transcribe),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM, words, chat),
]


def check(name, kind, make_batch, use, strategy):
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **QUIET)
    with trainer.init_module(empty_init=True):
        module = Tuned(name, kind)
    assert all(each.is_meta for each in module.parameters())
    torch.manual_seed(0)
    trainer.fit(module, [make_batch()])
    with tempfile.TemporaryDirectory() as folder:
        L.save_weights(module.model, folder)
        if not trainer.is_global_zero:
            return
        exported, info = kind.from_pretrained(folder, output_loading_info=True)
        original = kind.from_pretrained(name, dtype=torch.float32)
        assert not any(info.values()), info
        pairs = zip(exported.parameters(), original.parameters(), strict=True)
        change = max((new - old).abs().max().item() for new, old in pairs)
        assert 0 < change < 1e-2, change
        with torch.no_grad():
            print(f"{name}: {use(exported, name)!r}, and before training {use(original, name)!r}", flush=True)


if __name__ == "__main__":
    for model in MODELS:
        check(*model, strategy=sys.argv[1] if sys.argv[1:] else "fsdp")
