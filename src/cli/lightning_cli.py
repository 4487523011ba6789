"""From the command line to a call of the Trainer."""

import inspect
import os
import random
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import yaml
from torch.optim import Optimizer

from ..errors import CheckpointError, MisconfigurationException
from ..integrations.jsonargparse import WITHOUT_VALIDATION, skipping_typed_sections
from ..plugins.io import serialization
from ..trainer.callbacks.callback import Callback
from ..trainer.datamodule import LightningDataModule
from ..trainer.hparams import building_from_config
from ..trainer.module import LightningModule
from ..trainer.run.hooks import is_overridden
from ..trainer.trainer import Trainer
from ..utils import storage
from ..utils.instantiation import check_harmless, class_paths, instantiate_class, plain_settings
from ..utils.messages import rank_zero_info, rank_zero_warn
from ..utils.moved_classes import migrate_config
from ..utils.random_state import seed_everything
from ..utils.storage import SHARDED_META
from .config_files import with_own_class_paths, with_own_classes
from .links import drop_linked, write_linked
from .parser import LightningArgumentParser, ReduceLROnPlateau, jsonargparse
from .save_config import SaveConfigCallback
from .saved_classes import saved_class_path, unusable

ArgsType = list[str] | dict[str, Any] | Namespace | None


class LightningCLI:
    """Reads the command line and config files, builds the module, its data and a Trainer, and runs a subcommand.

    The command line wins over a file, a later file over an earlier one, and a file over the hyperparameters in
    `ckpt_path`. A subclass may define `before_fit`, `after_fit` and so on for each subcommand, and `fit` itself
    to be called instead of the Trainer's, with the same keyword arguments.

    Args:
        model_class: The module's class, or a function that returns a module. With None, the config names the class.
        datamodule_class: The same for the data module.
        save_config_callback: The class of the callback that saves the config, or None.
        save_config_kwargs: For that callback.
        trainer_class: The Trainer's class.
        trainer_defaults: Defaults for the Trainer's flags. Its `callbacks`, objects or configs, are always added.
        seed_everything_default: A seed, True for a random one that is saved with the config, or False for none.
        parser_kwargs: For the parser. An entry named after a subcommand is for that one's parser.
        parser_class: The parser's class.
        subclass_mode_model: Whether the config may name any subclass of `model_class`.
        subclass_mode_data: The same for `datamodule_class`.
        args: The arguments, or a config, instead of `sys.argv`.
        run: With False there are no subcommands, and the objects are only built.
        auto_configure_optimizers: Whether the config may have the sections `optimizer` and `lr_scheduler`.
        load_from_checkpoint_support: Whether hyperparameters that are objects are saved as their configs.
    """

    def __init__(
        self,
        model_class: Callable[..., LightningModule] | None = None,
        datamodule_class: Callable[..., LightningDataModule] | None = None,
        save_config_callback: type[SaveConfigCallback] | None = SaveConfigCallback,
        save_config_kwargs: dict[str, Any] | None = None,
        trainer_class: Callable[..., Trainer] = Trainer,
        trainer_defaults: dict[str, Any] | None = None,
        seed_everything_default: bool | int = True,
        parser_kwargs: dict[str, Any] | None = None,
        parser_class: type[LightningArgumentParser] = LightningArgumentParser,
        subclass_mode_model: bool = False,
        subclass_mode_data: bool = False,
        args: ArgsType = None,
        run: bool = True,
        auto_configure_optimizers: bool = True,
        load_from_checkpoint_support: bool = True,
    ) -> None:
        self.model_class = model_class
        self.datamodule_class = datamodule_class
        self.subclass_mode_model = subclass_mode_model or model_class is None
        self.subclass_mode_data = subclass_mode_data or datamodule_class is None
        self.save_config_callback = save_config_callback
        self.save_config_kwargs = save_config_kwargs or {}
        self.trainer_class = trainer_class
        self.trainer_defaults = trainer_defaults or {}
        self.seed_everything_default = seed_everything_default
        self.auto_configure_optimizers = auto_configure_optimizers
        self.parser_kwargs = parser_kwargs or {}
        self.parser_class = parser_class
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # for the classes that a config names

        own = {name: value for name, value in self.parser_kwargs.items() if name in self.subcommands()}
        self.setup_parser(run, {name: value for name, value in self.parser_kwargs.items() if name not in own}, own)
        if run:
            self._take_defaults_from_checkpoint(args)
        self.parse_arguments(self.parser, args)
        self.subcommand: str | None = self.config["subcommand"] if run else None
        self._seed()

        self.before_instantiate_classes()
        with building_from_config():
            self.instantiate_classes()
        if load_from_checkpoint_support:
            self._save_objects_as_configs()
        self.after_instantiate_classes()
        if self.subcommand is not None:
            self._run_subcommand(self.subcommand)

    # Parsing

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        """The Trainer's methods that are subcommands, each with the arguments that the command line leaves out."""
        evaluation = {name: {"model", "dataloaders", "datamodule"} for name in ("validate", "test", "predict")}
        return {"fit": {"model", "train_dataloaders", "val_dataloaders", "datamodule"}, **evaluation}

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        """Make a parser that takes config files."""
        parser = self.parser_class(**kwargs)
        parser.add_argument("-c", "--config", action="config", help="A YAML file with settings. It may be given again.")
        return parser

    def setup_parser(
        self, add_subcommands: bool, main_kwargs: dict[str, Any], subparser_kwargs: dict[str, Any]
    ) -> None:
        """Make `self.parser`."""
        self.parser = self.init_parser(**main_kwargs)
        self._subcommand_method_arguments: dict[str, list[str]] = {}
        if not add_subcommands:
            self._add_arguments(self.parser)
            return
        choices = self.parser.add_subcommands()
        kind = self.trainer_class if inspect.isclass(self.trainer_class) else Trainer
        for name, left_out in self.subcommands().items():
            summary = (inspect.getdoc(getattr(kind, name)) or "").partition("\n")[0]
            parser = self.init_parser(**{"description": summary, **subparser_kwargs.get(name, {})})
            self._add_arguments(parser)
            self._subcommand_method_arguments[name] = parser.add_method_arguments(kind, name, skip=set(left_out))
            self.parser._subparsers_by_name[name] = parser
            choices.add_subcommand(name, parser, help=summary)

    def _add_arguments(self, parser: LightningArgumentParser) -> None:
        self.add_default_arguments_to_parser(parser)
        self.add_core_arguments_to_parser(parser)
        self.add_arguments_to_parser(parser)
        if self.auto_configure_optimizers and not parser._optimizers:
            parser.add_optimizer_args()
        if self.auto_configure_optimizers and not parser._lr_schedulers:
            parser.add_lr_scheduler_args()
        self.link_optimizers_and_lr_schedulers(parser)

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add `seed_everything`."""
        about = "A seed, true for a random one, or false for none."
        parser.add_argument("--seed_everything", type=bool | int, default=self.seed_everything_default, help=about)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add the sections `trainer`, `model` and `data`."""
        parser.add_lightning_class_args(self.trainer_class, "trainer")
        defaults = with_own_classes(self.trainer_defaults)
        parser.set_defaults({f"trainer.{name}": value for name, value in defaults.items() if name != "callbacks"})
        parser.add_lightning_class_args(self.model_class or LightningModule, "model", self.subclass_mode_model)
        data = self.datamodule_class
        parser.add_lightning_class_args(data or LightningDataModule, "data", self.subclass_mode_data, data is not None)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Override this to add or link arguments."""

    @staticmethod
    def link_optimizers_and_lr_schedulers(parser: LightningArgumentParser) -> None:
        """Hand the optimizers and schedulers that have a `link_to` to that argument."""
        for key, (kind, target) in (parser._optimizers | parser._lr_schedulers).items():
            if target != "AUTOMATIC":
                parser.link_arguments(key, target, compute_fn=None if isinstance(kind, tuple) else partial(_spec, kind))

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        """Set `self.config`."""
        self.config = _parse(parser, args)

    def _parser(self, subcommand: str | None) -> LightningArgumentParser:
        if subcommand is None:
            return self.parser
        return self.parser._subparsers_by_name[subcommand]

    def _section(self, config: Any) -> Any:
        if self.subcommand is None:
            return config
        return config[self.subcommand]

    def _get(self, config: Any, key: str, default: Any = None) -> Any:
        return self._section(config).get(key, default)

    def _take_defaults_from_checkpoint(self, args: ArgsType) -> None:
        is_printing = False
        if args is None or isinstance(args, list):  # a draft is not the config to print
            words = sys.argv[1:] if args is None else args
            args = [word for word in words if len(word) < 4 or not "--print_config".startswith(word.split("=")[0])]
            is_printing = args != words
        with ExitStack() as stack:
            for parser in self.parser._subparsers_by_name.values():
                # Their keys can only be checked once the class is known.
                stack.enter_context(skipping_typed_sections(parser, ("model", "data")))
            draft = _parse(self.parser, args, **WITHOUT_VALIDATION)  # required arguments may be in the checkpoint
        name = draft.get("subcommand")
        if name is None or draft.get(f"{name}.ckpt_path") in (None, "last", "best", "hpc"):
            return
        path = os.fspath(draft[name].ckpt_path)
        weights_only = draft[name].get("weights_only")
        if is_printing and not storage.exists(path):
            return
        meta = os.path.join(path, SHARDED_META)
        try:
            checkpoint = serialization.load(meta if storage.exists(meta) else path, "cpu", weights_only)
            self._restore_sections(name, args, checkpoint, weights_only is False)
        except (CheckpointError, FileNotFoundError, MisconfigurationException) as error:
            self.parser.error(str(error))

    def _restore_sections(self, subcommand: str, args: ArgsType, checkpoint: dict[str, Any], trusted: bool) -> None:
        parser = self._parser(subcommand)
        refused = {}
        kinds: dict[str, Any] = {"model": LightningModule, "data": LightningDataModule}
        for key, base, names_class in (
            ("model", self.model_class, self.subclass_mode_model),
            ("data", self.datamodule_class, self.subclass_mode_data),
        ):
            if names_class and (path := saved_class_path(checkpoint, kinds[key].CHECKPOINT_HYPER_PARAMS_KEY)):
                if reason := unusable(path, base if isinstance(base, type) else kinds[key], trusted):
                    refused[key] = path, f"The checkpoint's {key} is a {path}, {reason} Name the class with --{key}."
                else:
                    parser._prefer_class(key, path)
                    rank_zero_info(f"The checkpoint's {key} is a {path}, which is built in place of a parent of it.")
        config = _parse(self.parser, args, _skip_validation=True)[subcommand]
        for key, (path, message) in refused.items():
            if not config.get(key) and (key == "model" or self.datamodule_class):
                raise MisconfigurationException(message)
            if (chosen := (config.get(key) or {}).get("class_path")) != path:
                rank_zero_warn(f"{message} This run has {chosen or 'none'}.")
        for key, kind in kinds.items():
            saved = plain_settings(drop_linked(parser, key, checkpoint.get(kind.CHECKPOINT_HYPER_PARAMS_KEY) or {}))
            saved = migrate_config(saved)
            if not trusted:
                check_harmless(saved)
            parser.take_as_defaults(key, config.get(key), saved)

    def _seed(self) -> None:
        seed = self._get(self.config, "seed_everything")
        if seed is True:  # launched ranks inherit the variable, and so take the first one's seed
            seed = int(os.environ.get("PL_GLOBAL_SEED") or random.SystemRandom().randrange(2**32))
        if seed is not False:
            self._section(self.config)["seed_everything"] = seed_everything(seed, workers=True)

    # Building

    def before_instantiate_classes(self) -> None:
        """Override this to change `self.config`."""

    def instantiate_classes(self) -> None:
        """Build `self.model`, `self.datamodule` and `self.trainer`."""
        self.config_init = self.parser.instantiate(self.config)
        self.model, self.datamodule = self._get(self.config_init, "model"), self._get(self.config_init, "data")
        self._give_model_its_optimizer()
        self.trainer = self.instantiate_trainer()

    def after_instantiate_classes(self) -> None:
        """Override this to change what was built."""

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        """Build the Trainer, with `kwargs` over the config's flags."""
        parser = self._parser(self.subcommand)
        flags = {**vars(self._get(self.config_init, "trainer")), **kwargs}
        flags = {name: value for name, value in flags.items() if not name.startswith("__")}
        callbacks = [
            *_listed(flags.get("callbacks")),
            *(self._get(self.config_init, key) for key in parser.callback_keys),
        ]
        callbacks += map(self._default_callback, _listed(self.trainer_defaults.get("callbacks")))
        if self.save_config_callback and not flags.get("fast_dev_run"):
            callbacks.append(self.save_config_callback(parser, self._section(self.config), **self.save_config_kwargs))
        return self.trainer_class(**flags | {"callbacks": [each for each in callbacks if each is not None]})

    def _default_callback(self, given: Any) -> Any:
        if hasattr(given, "lazy_get_init_data"):
            given.state_dict()  # a `lazy_instance` has no attributes until one of its methods is called
        if not isinstance(given, dict | str | jsonargparse.Namespace):
            return given
        parser = self.parser_class(exit_on_error=self.parser.exit_on_error)
        parser.add_subclass_arguments(Callback, "trainer_defaults.callbacks", fail_untyped=False)
        spec = {"class_path": given} if isinstance(given, str) else given
        return parser.instantiate(_parse(parser, {"trainer_defaults": {"callbacks": spec}})).trainer_defaults.callbacks

    @staticmethod
    def configure_optimizers(lightning_module: LightningModule, optimizer: Optimizer, lr_scheduler: Any = None) -> Any:
        """What the module's `configure_optimizers` returns for the config's optimizer and scheduler."""
        if isinstance(lr_scheduler, ReduceLROnPlateau):
            return {"optimizer": optimizer, "lr_scheduler": lr_scheduler, "monitor": lr_scheduler.monitor}
        if lr_scheduler is None:
            return optimizer
        return ([optimizer], [lr_scheduler])

    def _give_model_its_optimizer(self) -> None:
        parser = self._parser(self.subcommand)
        optimizers, schedulers = (
            [
                _spec(kind, settings)
                for key, (kind, target) in added.items()
                if target == "AUTOMATIC" and (settings := self._get(self.config_init, key))
            ]
            for added in (parser._optimizers, parser._lr_schedulers)
        )
        if not self.auto_configure_optimizers or not (optimizers or schedulers):
            return
        if len(optimizers) != 1 or len(schedulers) > 1:
            raise MisconfigurationException(
                f"The config has {len(optimizers)} optimizers and {len(schedulers)} schedulers. It can give the module "
                "one optimizer, with one scheduler or none. For more, pass link_to to add_optimizer_args."
            )
        if is_overridden("configure_optimizers", self.model, LightningModule):
            rank_zero_warn(f"The config's optimizer replaces {type(self.model).__name__}.configure_optimizers.")
        finish = self.configure_optimizers
        self.model.configure_optimizers = partial(_configure_optimizers, self.model, finish, *optimizers, *schedulers)

    def _save_objects_as_configs(self) -> None:
        parser = self._parser(self.subcommand)
        config = yaml.safe_load(
            parser.dump(self._section(self.config), skip_link_targets=False, skip_unset=False, format="yaml")
        )
        for owner, key, names_class in (
            (self.model, "model", self.subclass_mode_model),
            (self.datamodule, "data", self.subclass_mode_data),
        ):
            settings = config.get(key) or {}
            arguments = settings.get("init_args", {}) if names_class else settings
            if names_class and settings and (owner.hparams or not arguments):  # else it would be restored with defaults
                owner._class_path = settings["class_path"]
            specs = {name: spec for name, spec in arguments.items() if name in owner.hparams and any(class_paths(spec))}
            write_linked(parser, key, owner, specs)
            for name, spec in specs.items():
                owner.hparams[name] = owner._hparams_initial[name] = spec
                owner.hparams["_instantiator"] = "lightning.pytorch.cli.instantiate_module"

    def _run_subcommand(self, subcommand: str) -> None:
        getattr(self, f"before_{subcommand}", lambda: None)()
        arguments = {name: self._get(self.config_init, name) for name in self._subcommand_method_arguments[subcommand]}
        data = {} if self.datamodule is None else {"datamodule": self.datamodule}
        own = getattr(self, subcommand, None)
        (own if callable(own) else getattr(self.trainer, subcommand))(model=self.model, **data, **arguments)
        getattr(self, f"after_{subcommand}", lambda: None)()


def _parse(parser: LightningArgumentParser, args: ArgsType, **options: Any) -> Any:
    try:
        if args is None or isinstance(args, list):
            words = sys.argv[1:] if args is None else args
            return parser.parse_args([with_own_class_paths(word) for word in words], **options)
        return parser.parse_object(with_own_classes(args), **options)
    except MisconfigurationException as error:
        parser.error(str(error))


def _listed(given: Any) -> list[Any]:
    if isinstance(given, list | tuple):
        return list(given)
    return [given]


def _spec(kind: Any, settings: Any) -> dict[str, Any]:
    """A section as `class_path` and `init_args`, whether or not the config chose the class."""
    plain: dict[str, Any] = settings.as_dict() if isinstance(settings, jsonargparse.Namespace) else settings
    if isinstance(kind, tuple):
        return plain
    return {"class_path": f"{kind.__module__}.{kind.__name__}", "init_args": plain}


def _configure_optimizers(module: LightningModule, finish: Any, optimizer: Any, scheduler: Any = None) -> Any:
    """Built only when the Trainer asks, as a strategy may replace the parameters before that."""
    built = instantiate_class(module.parameters(), optimizer)
    return finish(module, built, scheduler and instantiate_class(built, scheduler))
