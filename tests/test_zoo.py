"""A few cells of the zoo. `make zoo` has all."""

import checks
import pytest
import run

BY_NAME = {each.name: each for each in run.ARCHITECTURES}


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
    ],
)
def test_a_cell_is_equal(name, column, note):
    assert run.run_cell(BY_NAME[name], column) == ("equal", note)


def test_a_wrong_result_shows():
    before = checks.with_weights(BY_NAME["torch_mlp"]).state_dict()
    trained = checks.plain_loop(BY_NAME["torch_mlp"], parts=1).state_dict()
    with pytest.raises(checks.WrongResult):
        checks.compare({name: before[name].lerp(each, 0.99) for name, each in trained.items()}, trained, before)
