"""Import the user's code for the length of one call, so that the next call starts afresh."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_NEVER_REPLACED = ("harness", "__main__")


@contextmanager
def temporary_imports() -> Iterator[None]:
    """Afterwards, forget what came from the working folder, or from folders added to the path.

    Two folders may each hold a `models.py`. Installed packages stay, since many cannot be
    imported twice.
    """
    path = list(sys.path)
    modules = dict(sys.modules)
    try:
        yield
    finally:
        added = {os.path.abspath(folder) for folder in sys.path[: len(sys.path) - len(path)]}
        added |= {os.path.abspath(folder) for folder in sys.path if folder not in path}
        for name, module in _top_level_modules():
            is_new = modules.get(name) is not module
            if is_new and added & _folders(module.__spec__) and not _is_installed(module):
                _forget(name)
        sys.path[:] = path
        sys.modules.update(modules)


def import_from_working_folder(name: str) -> ModuleType:
    """Call this inside `temporary_imports`. The folder's modules hide others of the same name."""
    folder = os.getcwd()
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    for other, module in _top_level_modules():
        is_foreign = folder not in _folders(module.__spec__) and not _is_installed(module)
        if is_foreign and PathFinder.find_spec(other, [folder]):
            _forget(other)
    return importlib.import_module(name)


def _top_level_modules() -> list[tuple[str, ModuleType]]:
    return [
        (name, module)
        for name, module in list(sys.modules.items())
        if "." not in name and name not in _NEVER_REPLACED and getattr(module, "__spec__", None)
    ]


def _folders(spec: ModuleSpec | None) -> set[str]:
    """The entries of the path that a top-level module was found in."""
    if not spec:
        return set()
    places = list(spec.submodule_search_locations or ())
    if not places and spec.has_location and spec.origin:
        places = [spec.origin]
    return {os.path.dirname(os.path.abspath(place)) for place in places}


def _is_installed(module: ModuleType) -> bool:
    """Whether it is part of Python, or in some site-packages folder."""
    if module.__name__ in sys.stdlib_module_names:
        return True
    return all(folder.endswith("-packages") for folder in _folders(module.__spec__))


def _forget(name: str) -> None:
    for loaded in list(sys.modules):
        if loaded.partition(".")[0] == name:
            del sys.modules[loaded]
