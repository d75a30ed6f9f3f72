"""The `darknet_check` fixture.

Pytest loads this in every project of the environment, and one may have a `harness` of its own.
So this file lies outside the package, and imports none of it until a test calls the fixture.
"""

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from harness.verify.result import Result

_PACKAGE = "harness"
_set_aside: dict[str, ModuleType] = {}  # our modules, while the project's own has their name


@pytest.fixture(scope="session")
def darknet_check() -> Callable[..., "Result"]:
    """Return a function that calls `harness.check`, and fails the test with the diagnosis.

    The workers of pytest-xdist share one build of darknet.
    """

    def check(*args: Any, **options: Any) -> "Result":
        __tracebackhide__ = True
        with _our_package():
            import harness
            from harness.report.text import text

            try:
                result = harness.check(*args, **options)
            except harness.HarnessError as error:
                raise pytest.fail.Exception(str(error), pytrace=False) from None
            if not result.passed:
                pytest.fail(text(result), pytrace=False)
        return result

    return check


@contextmanager
def _our_package() -> Iterator[None]:
    """Inside the block, `import harness` gives the package beside this file."""
    ours = PathFinder.find_spec(_PACKAGE, [os.path.dirname(__file__)])
    assert ours and ours.loader
    visible = importlib.util.find_spec(_PACKAGE)
    if visible and visible.origin == ours.origin:
        yield
        return
    theirs = _take_modules()
    try:
        sys.modules.update(_set_aside)
        if not _set_aside:
            sys.modules[_PACKAGE] = importlib.util.module_from_spec(ours)
            ours.loader.exec_module(sys.modules[_PACKAGE])
        yield
    finally:
        _set_aside.update(_take_modules())
        sys.modules.update(theirs)


def _take_modules() -> dict[str, ModuleType]:
    """Remove the package that now has our name from `sys.modules`, and return its modules."""
    names = [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]
    return {name: sys.modules.pop(name) for name in names}
