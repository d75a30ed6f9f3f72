"""The result for programs: JSON, JUnit XML and GitHub's step summary."""

import dataclasses
import html
import io
import json
import math
from typing import Any

from harness.console import printable
from harness.facts import claim_lines
from harness.report.text import headline, text
from harness.verify.result import UNVALIDATED, Result

SCHEMA = 1


def as_json(result: Result) -> bytes:
    def finite(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """JSON has no infinity, and null already means "not compared"."""
        return {k: 1e300 if isinstance(v, float) and not math.isfinite(v) else v for k, v in pairs}

    record = {"schema": SCHEMA} | dataclasses.asdict(result, dict_factory=finite)
    return json.dumps(record, indent=1, allow_nan=False).encode() + b"\n"


def as_junit(result: Result) -> bytes:
    from junitparser import Failure, JUnitXml, Skipped, TestCase, TestSuite

    verdict = TestCase("verdict", "darknet-harness")
    verdict.system_out = text(result)
    if result.verdict == UNVALIDATED:
        verdict.result = [Skipped(headline(result))]
    elif not result.passed:
        verdict.result = [Failure(printable(f"{result.message} {result.fix}"), result.cause)]
    suite, document, file = TestSuite("darknet-harness"), JUnitXml(), io.BytesIO()
    suite.add_property("runs_on", ", ".join(result.runs_on))
    for line in claim_lines(result.assumed):
        suite.add_property("assumed", printable(line))
    suite.add_testcase(verdict)
    for image in result.images:
        case = TestCase(printable(image.path), "darknet-harness.images")
        if not image.agrees:
            problem = f"{image.unmatched} boxes unmatched, layer error {image.layer_error:.2g}"
            case.result = [Failure(problem, result.cause)]
        suite.add_testcase(case)
    document.add_testsuite(suite)
    document.update_statistics()
    document.write(file)
    return file.getvalue()


def as_summary(result: Result) -> bytes:
    """Inside <pre>, GitHub reads no Markdown."""
    return f"\n### {headline(result)}\n\n<pre>{html.escape(text(result))}</pre>\n".encode()
