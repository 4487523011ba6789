"""The functions and loop counters that libraries take from Lightning give what Lightning's do."""

import importlib
import inspect
from argparse import Namespace

import lightning.pytorch as lightning
import pytest
import torch
from torch import nn

import fulmen
from fulmen.compat.modules import Alias
from fulmen.compat.table import PYTORCH


def ours(path):
    return Alias("fulmen.alias", path, PYTORCH[path])


def theirs(path):
    return importlib.import_module(f"lightning.pytorch.{path}")


class Hooked:
    def __init__(this, size, *rest, **options):
        pass

    def named(self, batch, index):
        pass

    def starred(self, *args):
        pass


def signatures(find):
    ask = find("utilities.signature_utils").is_param_in_hook_signature
    options = [{}, {"explicit": True}, {"min_args": 2}, {"min_args": 3}]
    hooks = [Hooked(1).named, Hooked(1).starred]
    return [ask(hook, name, **each) for hook in hooks for name in ("index", "other") for each in options]


def merging(find):
    dicts = [{"a": 1, "b": 4, "in": {"c": 1}}, {"a": 3, "b": 2, "in": {"c": 5}, "d": 7}]
    return find("loggers.logger").merge_dicts(dicts, {"b": min, "in": {"c": sum}})


def summary(find):
    module = find("utilities.model_summary.model_summary")
    row = module.LayerSummary(layer := nn.Linear(2, 3))
    before = row.in_size
    layer(torch.ones(5, 2))
    figures = (row.in_size, row.out_size, row.layer_type, row.num_parameters, row.training, len(layer._forward_hooks))
    return before, figures, module.parse_batch_shape([torch.ones(2), "x"]), module.get_formatted_model_size(1234.5)


def tying(find):
    module, model = find("utilities.parameter_tying"), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    module.set_shared_parameters(model, [["0.weight", "1.weight"]])
    return module.find_shared_parameters(model)


def memory(find):
    module = find("utilities.memory")
    messages = ["CUDA out of memory", "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED.", "other"]
    errors = [*map(RuntimeError, messages), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
    asks = (module.is_cuda_out_of_memory, module.is_cudnn_snafu, module.is_out_of_cpu_memory)
    return [ask(error) for ask in asks for error in errors]


def saving(find):
    module, hparams = find("core.saving"), {"a": {"b": 1, "c": 2}}
    module.update_hparams(hparams, {"a": {"b": 3}, "d": "text"})
    module.save_hparams_to_tags_csv("./tags.csv", Namespace(**hparams))
    return module.load_hparams_from_tags_csv("./tags.csv"), module.convert("1.5")


def parsing(find):
    module = find("utilities.parsing")

    class Base(find("core.mixins").HyperparametersMixin):
        def __init__(self, width):
            super().__init__()
            self.chain = module.collect_init_args(inspect.currentframe(), [], classes=(Base,))
            module.save_hyperparameters(self, ignore="depth", frame=inspect.currentframe())

    class Child(Base):
        def __init__(self, depth, **rest):
            super().__init__(4)

    hparams, child = {"a": 1, "b": lambda: 0}, Child(2, rate=0.5)
    with pytest.warns(UserWarning, match="'b'"):
        module.clean_namespace(hparams)
    return hparams, module.parse_class_init_keys(Hooked), child.chain, dict(child.hparams)


def lengths(find):
    strategy = find("strategies").SingleDeviceStrategy()
    return [find("utilities.data").has_len_all_ranks(loader, strategy) for loader in ([1], iter([1]))]


def small_ones(find):
    with pytest.raises(ValueError, match="nan"):
        find("loops.utilities").check_finite_loss(torch.tensor(float("nan")))
    return find("callbacks.timer").Interval.epoch == "epoch", find("core.optimizer").do_nothing_closure()


@pytest.mark.parametrize("use", [signatures, merging, summary, tying, memory, saving, parsing, lengths, small_ones])
def test_a_function_gives_what_lightnings_does(use):
    assert use(ours) == use(theirs)


@pytest.mark.parametrize("automatic", [True, False])
def test_the_loops_counters(automatic):
    def notes(package, find):
        class Module(package.LightningModule):
            def training_step(self, batch, batch_idx):
                self.note()

            def on_train_batch_end(self, outputs, batch, batch_idx):
                self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed += 1

            def note(self):
                loop = self.trainer.fit_loop
                steps = loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed
                ready = (loop.epoch_progress.current.ready, loop.epoch_loop.batch_progress.total.ready)
                found.append((ready, steps, self.global_step))

            on_train_start = on_train_epoch_start = on_train_epoch_end = on_train_end = note

            def configure_optimizers(self):
                return torch.optim.SGD([torch.zeros((), requires_grad=True)])

        found, module = [], Module()
        module.automatic_optimization = automatic
        logger = package.loggers.CSVLogger("logs", version="long name")
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = package.Trainer(accelerator="cpu", max_epochs=2, logger=logger, **quiet)
        trainer.fit(module, torch.utils.data.DataLoader(range(2)))
        found.append(find("callbacks.progress.progress_bar").get_standard_metrics(trainer))
        return found

    assert notes(fulmen, ours) == notes(lightning, theirs)


def test_the_suffix_of_a_loaders_metrics():
    assert fulmen.Trainer(logger=False)._results.DATALOADER_SUFFIX.format(1) == "/dataloader_idx_1"
