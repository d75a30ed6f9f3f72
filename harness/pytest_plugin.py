"""The `darknet_check` fixture. Until a test calls it, nothing but this file is imported."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

import harness

if TYPE_CHECKING:
    from harness.verify.result import Result


@pytest.fixture(scope="session")
def darknet_check() -> Callable[..., "Result"]:
    """`harness.check`, failing the test with the diagnosis. Workers share one build."""

    def check(*args: Any, **options: Any) -> "Result":
        __tracebackhide__ = True
        from harness.report.text import text

        try:
            result = harness.check(*args, **options)
        except harness.HarnessError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        if not result.passed:
            pytest.fail(text(result), pytrace=False)
        return result

    return check
