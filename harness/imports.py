"""Import the user's code for the length of one call, so that the next call starts afresh."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from weakref import WeakSet

_NEVER_REPLACED = ("harness", "__main__")
_TEMPORARY: WeakSet[ModuleType] = WeakSet()  # installed packages to forget all the same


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
        added = _folders_added_since(path)
        for name, module in _top_level_modules():
            is_new = modules.get(name) is not module
            is_local = added & _folders(module.__spec__) and not _is_installed(module)
            if is_new and (is_local or module in _TEMPORARY):
                _forget(name)
        sys.path[:] = path
        sys.modules.update(modules)


def _folders_added_since(old_path: list[str]) -> set[str]:
    """Return the path's new entries, and those that were put in front although it had them."""
    in_front = sys.path[: len(sys.path) - len(old_path)]
    new = [folder for folder in sys.path if folder not in old_path]
    return {os.path.abspath(folder) for folder in in_front + new}


def forget_afterwards(package: str) -> None:
    """Have `temporary_imports` forget this installed package too, if it is imported."""
    if package in sys.modules:
        _TEMPORARY.add(sys.modules[package])


def import_from_working_folder(name: str) -> ModuleType:
    """Import a module, looking in the working folder first. Call it in `temporary_imports`."""
    put_first(os.getcwd())
    return importlib.import_module(name)


def put_first(folder: str, over_installed: bool = False) -> None:
    """Put a folder first on the path, so that its modules hide others of the same name.

    Call it in `temporary_imports`. An installed package that is imported already is hidden only
    with `over_installed`.
    """
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    for name, module in _top_level_modules():
        if folder in _folders(module.__spec__) or name in sys.stdlib_module_names:
            continue
        own = PathFinder.find_spec(name, [folder])
        # A plain folder, such as docker/, has no origin, and never hides an installed package.
        if own and (not _is_installed(module) or (over_installed and own.origin)):
            _forget(name)


def found_in(package: str) -> set[str]:
    """Return the entries of the path that importing this top-level name would take it from."""
    if package in sys.modules:
        return _folders(getattr(sys.modules[package], "__spec__", None))
    return _folders(importlib.util.find_spec(package))


def _top_level_modules() -> list[tuple[str, ModuleType]]:
    return [
        (name, module)
        for name, module in list(sys.modules.items())
        if "." not in name and name not in _NEVER_REPLACED and getattr(module, "__spec__", None)
    ]


def _folders(spec: ModuleSpec | None) -> set[str]:
    """Return the entries of the path that a top-level module was found in."""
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
    """Remove a top-level module and its submodules from `sys.modules`."""
    for loaded in list(sys.modules):
        if loaded.partition(".")[0] == name:
            del sys.modules[loaded]
