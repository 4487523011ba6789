"""Saving the full config beside the logs."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from ..errors import MisconfigurationException
from ..plugins.environments import SLURMEnvironment
from ..trainer.callbacks.callback import Callback
from ..utils import storage
from ..utils.moved_classes import migrate_text
from ..utils.secrets import is_secret, without_secrets
from .public_paths import with_public_paths

if TYPE_CHECKING:
    from ..trainer.module import LightningModule
    from ..trainer.trainer import Trainer


class SaveConfigCallback(Callback):
    """Writes the config that reproduces the run into `trainer.log_dir`. Secrets are left out.

    Args:
        parser: The parser that read the config.
        config: The config.
        config_filename: The file's name.
        overwrite: Whether a file with another config may be replaced. A resumed run may always replace it.
        multifile: Whether parts that came from files of their own are saved as such.
        save_to_log_dir: With False only `save_config` is called, which a subclass then has to write.
    """

    def __init__(
        self,
        parser: Any,
        config: Any,
        config_filename: str = "config.yaml",
        overwrite: bool = False,
        multifile: bool = False,
        save_to_log_dir: bool = True,
    ) -> None:
        if not save_to_log_dir and type(self).save_config is SaveConfigCallback.save_config:
            raise MisconfigurationException("With save_to_log_dir=False nothing is saved. Override save_config.")
        self.parser = parser
        self.config = config
        self.config_filename = config_filename
        self.overwrite = overwrite
        self.multifile = multifile
        self.save_to_log_dir = save_to_log_dir
        self.already_saved = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not self.already_saved:
            if self.save_to_log_dir:
                trainer.strategy.ranks.on_rank_zero(lambda: self._write(trainer.log_dir or trainer.default_root_dir))
            if trainer.is_global_zero:
                self.save_config(trainer, pl_module, stage)
            self.already_saved = True

    def save_config(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Override this to save the config somewhere else too, such as with a logger. Only rank zero calls it."""

    def _write(self, folder: str) -> None:
        path = os.path.join(folder, self.config_filename)
        config = _config_without_secrets(self.config)
        # A secret may be a required argument.
        options = {"skip_unset": False, "skip_validation": config is not self.config}
        text = self.parser.dump(config, **options)
        may_replace = self.overwrite or self.config.get("ckpt_path") or SLURMEnvironment.restart_count()
        if not may_replace and _holds_other_config(path, text):
            raise MisconfigurationException(
                f"{path} holds another config. Use another folder, or pass save_config_kwargs={{'overwrite': True}} "
                "to LightningCLI."
            )
        if self.multifile:
            storage.get_filesystem(folder).makedirs(folder, exist_ok=True)
            self.parser.save(config, path, overwrite=True, multifile=True, **options)
        else:
            with storage.atomic_write(path) as file:
                file.write(text.encode())


def _holds_other_config(path: str, text: str) -> bool:
    """Another path for the same class does not make it another config."""
    if not storage.exists(path):
        return False
    stored = storage.get_filesystem(path).cat_file(path).decode(errors="replace")
    return with_public_paths(migrate_text(stored)) != text


def _config_without_secrets(config: Any) -> Any:
    """A secret's key goes too, so that the next run takes it from the command line or the environment."""
    cleaned = config.clone()
    has_changed = False
    for key, value in config.items():
        if is_secret(key.rpartition(".")[2], value):
            cleaned.pop(key)
            has_changed = True
        elif (shown := without_secrets(value)) is not value:
            cleaned[key] = shown
            has_changed = True
    return cleaned if has_changed else config
