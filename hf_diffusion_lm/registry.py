"""Name-to-component registries: the extension points for schedules, processes, losses, networks and samplers."""

from collections.abc import Callable, Iterator, Mapping
from typing import Generic, TypeVar, overload

from .validation import format_suggestion

T = TypeVar("T")


class Registry(Mapping[str, T], Generic[T]):
    """Maps the names that configs store to the components that implement them.

    Args:
        kind (`str`): The kind of component, as in `hd.register_<kind>`.
        built_ins (`Mapping[str, T]`): The library's components, which cannot be replaced.
    """

    def __init__(self, kind: str, built_ins: Mapping[str, T]) -> None:
        self.kind = kind
        self._built_in_names = frozenset(built_ins)
        self._components = dict(built_ins)

    def __getitem__(self, name: str) -> T:
        return self._components[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._components)

    def __len__(self) -> int:
        return len(self._components)

    def is_built_in(self, name: str) -> bool:
        """Return whether `name` is one of the library's components."""
        return name in self._built_in_names

    def resolve(self, name: object) -> T:
        """Return the component called `name`, or raise a `ValueError` that explains how to register it."""
        if not isinstance(name, str) or name not in self._components:
            raise ValueError(
                f"Unknown {self.kind} {name!r}. {format_suggestion(name, self)} "
                f"A custom one must first be registered with `hd.register_{self.kind}`."
            )
        return self._components[name]

    @overload
    def register(self, name: str) -> Callable[[T], T]: ...

    @overload
    def register(self, name: str, component: T) -> T: ...

    def register(self, name: str, component: T | None = None) -> T | Callable[[T], T]:
        """Register `component` under `name`. Registering a custom name again replaces it, as a notebook cell does.

        Args:
            name (`str`): The name that configs store.
            component (*optional*): The component. Omit it to use this method as a decorator.

        Returns:
            `component`, or a decorator if it was omitted.
        """
        if not isinstance(name, str) or not name:
            raise ValueError(f"The name of a {self.kind} must be a non-empty string, got {name!r}.")
        if self.is_built_in(name):
            raise ValueError(f"{name!r} is a built-in {self.kind} and cannot be replaced. Choose another name.")
        if component is None:
            return lambda decorated: self.register(name, decorated)
        self._components[name] = component
        return component
