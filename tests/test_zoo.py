"""A few cells of the zoo. `make zoo` has all."""

import checks
import of_torch
import pytest


@pytest.mark.long(but_for=["gpt2", "torch_encoder", "unet", "switch", "dit", "modernbert"])
@pytest.mark.parametrize(
    ("name", "column", "note"),
    [
        ("gpt2", "tensor_parallel", "54%"),
        ("mamba", "tensor_parallel", "54%, gathers"),
        ("torch_encoder", "context_parallel", "50%, gathers"),
        ("bart", "context_parallel", "50%"),
        ("jamba", "pipeline_parallel", "62%, in turn"),
        ("unet", "pipeline_parallel", "64%"),
        ("llama4_text", "expert_parallel", "50%"),
        ("switch_transformers", "expert_parallel", "50%"),
        ("dit", "export", ""),
        ("bart", "flags", "fused, skips"),
        ("modernbert", "flags", "fused, skips"),
        ("mamba2", "flags", "fused"),
    ],
)
def test_a_cell_is_equal(name, column, note):
    import run  # diffusers takes seconds to import

    (architecture,) = [each for each in run.ARCHITECTURES if each.name == name]
    assert run.run_cell(architecture, column) == ("equal", note)


def test_a_wrong_result_shows():
    before = checks.with_weights(of_torch.ARCHITECTURES[-1]).state_dict()
    trained = checks.plain_loop(of_torch.ARCHITECTURES[-1], parts=1).state_dict()
    with pytest.raises(checks.WrongResult):
        checks.compare({name: before[name].lerp(each, 0.99) for name, each in trained.items()}, trained, before)
