"""`load_from_checkpoint` builds the module that was saved."""

from argparse import Namespace
from fractions import Fraction

import pytest
from kit import OneWeight, batches, trainer

from fulmen.errors import CheckpointError


def saved(model):
    (run := trainer()).fit(model, batches(1))
    run.save_checkpoint("model.ckpt")
    return "model.ckpt"


@pytest.mark.parametrize("kind", [dict, Namespace])
@pytest.mark.parametrize("given", [{"scale": 5}, {"scale": 5, "shift": 2}, {"scale": 5, "more": 3}, {}, None], ids=str)
def test_a_config_that_was_merged_with_defaults_comes_back(given, kind):
    class Merging(OneWeight):
        def __init__(self, config=None):
            super().__init__()
            self.save_hyperparameters(kind(**{"scale": 1, "shift": 0, **(config or {})}))
            self.scale = self.hparams.scale

    loaded = Merging.load_from_checkpoint(saved(model := Merging(given)))
    assert (loaded.scale, loaded.hparams) == (model.scale, model.hparams)
    if given:
        assert Merging.load_from_checkpoint("model.ckpt", scale=7).scale == 7
    else:  # nothing showed that `config` is where the items come from
        with pytest.raises(TypeError, match="scale=1 for 7"):
            Merging.load_from_checkpoint("model.ckpt", scale=7)


def test_hyperparameters_that_cannot_be_handed_back_are_named():
    class Deriving(OneWeight):
        def __init__(self, size="small"):
            super().__init__()
            self.save_hyperparameters({"scale": {"small": 1, "large": 5}[size]})

    with pytest.raises(TypeError, match=r"scale=1 for 5.*\['size'\]"):
        Deriving.load_from_checkpoint(saved(Deriving("large")))
    assert Deriving.load_from_checkpoint("model.ckpt", size="large").hparams.scale == 5


def test_what_was_left_out_is_asked_for_and_a_misspelt_argument_is_refused():
    class Activated(OneWeight):
        def __init__(self, activation=lambda x: x, scale=1):
            super().__init__()
            self.save_hyperparameters()

    assert Activated.load_from_checkpoint(saved(Activated())).hparams.activation(3) == 3
    with pytest.warns(UserWarning, match="'activation' is left out"):
        path = saved(Activated(lambda x: 2 * x))
    with pytest.raises(TypeError, match=r"trained with \['activation'\]"):
        Activated.load_from_checkpoint(path)
    assert Activated.load_from_checkpoint(path, activation=abs).hparams.activation is abs
    with pytest.raises(TypeError, match=r"no argument 'scael'. Did you mean 'scale'"):
        Activated.load_from_checkpoint(path, activation=abs, scael=2)


def test_torchs_variable_stands_in_for_weights_only(monkeypatch):
    class Carrying(OneWeight):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["share"] = Fraction(1, 3)

    path = saved(Carrying())
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    trainer(max_epochs=2).fit(resumed := OneWeight(), batches(1), ckpt_path=path)
    assert (OneWeight.load_from_checkpoint(path).applied, resumed.applied) == (1, 2)
    with pytest.raises(CheckpointError, match="Fraction"):
        OneWeight.load_from_checkpoint(path, weights_only=True)
