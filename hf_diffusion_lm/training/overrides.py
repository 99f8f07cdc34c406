"""Temporary replacement of an object's attributes."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def override_attributes(target: object, **values: object) -> Iterator[None]:
    """Set instance attributes of `target` to `values`, and restore or remove them on exit."""
    attributes = vars(target)
    original_values = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(original_values)
