"""A strategy and a precision of one's own, picked by name, training the digits classifier on two ranks."""

import torch
from digits import Classifier, Digits

import fulmen as L
from fulmen.plugins import Precision, register_precision
from fulmen.strategies import ParallelStrategy, StrategyRegistry


@StrategyRegistry.register("one_bucket", description="All gradients in one collective", start_method="fork")
class OneBucket(ParallelStrategy):
    """Data parallelism without a wrapper: the gradients are averaged after the backward pass."""

    def setup_module(self, module: torch.nn.Module) -> torch.nn.Module:
        module.load_state_dict(self.broadcast(module.state_dict()))
        return module

    def sync_gradients(self, module: torch.nn.Module) -> None:
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if not trained:
            return
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in trained]
        bucket = self.reduce(torch.cat([gradient.flatten() for gradient in gradients]), reduce_op="mean")
        for parameter, mean in zip(trained, bucket.split([each.numel() for each in trained]), strict=True):
            parameter.grad = mean.view_as(parameter)


class EightBitInputs(Precision):
    """Float32 arithmetic on inputs that were rounded to float8."""

    precision = "fp8-inputs"

    def convert_input(self, data: list[torch.Tensor]) -> list[torch.Tensor]:
        return [part.to(torch.float8_e4m3fn).float() if part.is_floating_point() else part for part in data]


register_precision("fp8-inputs", lambda device: EightBitInputs())


def main() -> float:
    L.seed_everything(0)
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy="one_bucket", precision="fp8-inputs", max_epochs=4)
    trainer.fit(model := Classifier(), data := Digits())
    return trainer.test(model, data)[0]["accuracy"]


if __name__ == "__main__":
    main()
