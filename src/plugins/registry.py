"""A table from names to classes, with preset arguments and a description."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

from ..errors import MisconfigurationException
from ..utils.messages import rank_zero_warn, unknown_choice

Factory = TypeVar("Factory", bound=Callable[..., Any])


class Registry(dict[str, dict[str, Any]]):
    """Maps a name to the class to build, its preset arguments and a description.

    Args:
        kind: What is registered, such as `"strategy"`. It is the key of the class in each entry.
        group: The entry-point group through which other packages add names. An entry point is a class, or a
            function that takes the registry.
        class_hook: The class method through which a class of an entry point registers its own names.
    """

    def __init__(self, kind: str, group: str, class_hook: str) -> None:
        super().__init__()
        self._kind = kind
        self._group = group
        self._class_hook = class_hook
        self._has_loaded_entry_points = False

    @overload
    def register(
        self, name: str, strategy: None = None, description: str | None = None, override: bool = False, **params: Any
    ) -> Callable[[Factory], Factory]: ...

    @overload
    def register(
        self, name: str, strategy: Factory, description: str | None = None, override: bool = False, **params: Any
    ) -> Factory: ...

    def register(
        self, name: str, strategy: Any = None, description: str | None = None, override: bool = False, **params: Any
    ) -> Any:
        """Register a class under `name`, to be built with `params`. Without a class, this is a decorator."""
        if not isinstance(name, str):
            raise TypeError(f"A {self._kind} is registered under a string, but the name given is {name!r}.")
        if name in self and not override:
            raise MisconfigurationException(
                f"A {self._kind} named {name!r} is registered already. Choose another name, or pass override=True."
            )

        def add(factory: Factory) -> Factory:
            self[name] = {
                self._kind: factory,
                f"{self._kind}_name": name,
                "description": description or "",
                "init_params": params,
            }
            return factory

        factory = strategy or params.pop(self._kind, None)
        return add if factory is None else add(factory)

    def get(self, name: str, default: Any = None) -> Any:
        """Build what is registered under `name`. An unknown name gives `default`, or raises if there is none."""
        if name in self or name in self.names():
            return self[name][self._kind](**self[name]["init_params"])
        if default is not None:
            return default
        raise _UnknownName(*unknown_choice(self._kind, name, self.names()).args)

    def remove(self, name: str) -> None:
        """Forget a name."""
        if name not in self.names():
            raise _UnknownName(*unknown_choice(self._kind, name, self.names()).args)
        del self[name]

    def names(self) -> list[str]:
        """Every name, those of installed packages included."""
        if not self._has_loaded_entry_points:
            self._has_loaded_entry_points = True
            self._load_entry_points()
        return list(self)

    def _load_entry_points(self) -> None:
        from importlib.metadata import entry_points

        for entry in entry_points(group=self._group):
            try:
                loaded = entry.load()
                if not isinstance(loaded, type):
                    loaded(self)
                    continue
                if self._class_hook in vars(loaded):
                    getattr(loaded, self._class_hook)(self)
                if entry.name not in self:
                    self.register(entry.name, loaded, (loaded.__doc__ or "").strip().partition("\n")[0])
            except Exception as error:
                rank_zero_warn(f"The {self._kind} {entry.name!r} ({entry.value}) could not be loaded: {error!r}")


class _UnknownName(MisconfigurationException, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote it
