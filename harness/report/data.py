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

SCHEMA = 1  # the version of the JSON's layout
_NOT_FINITE = 1e300  # JSON has no infinity, and null already means "not compared"


def json_bytes(fields: dict[str, Any]) -> bytes:
    """Write the fields of any command's JSON report, after the schema's version."""
    record = {"schema": SCHEMA} | fields
    return json.dumps(record, indent=1, allow_nan=False).encode() + b"\n"


def as_json(result: Result) -> bytes:
    return json_bytes(dataclasses.asdict(result, dict_factory=_finite_fields))


def _finite_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    finite = {}
    for name, value in fields:
        is_unwritable = isinstance(value, float) and not math.isfinite(value)
        finite[name] = _NOT_FINITE if is_unwritable else value
    return finite


def as_junit(result: Result) -> bytes:
    """Return one test case for the verdict, and one for each image."""
    from junitparser import Failure, JUnitXml, Skipped, TestCase, TestSuite

    verdict = TestCase("verdict", "darknet-harness")
    verdict.system_out = text(result)
    if result.verdict == UNVALIDATED:
        verdict.result = [Skipped(headline(result))]
    elif not result.passed:
        verdict.result = [Failure(printable(f"{result.message} {result.fix}"), result.cause)]

    suite = TestSuite("darknet-harness")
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

    document = JUnitXml()
    document.add_testsuite(suite)
    document.update_statistics()
    file = io.BytesIO()
    document.write(file)
    return file.getvalue()


def as_summary(result: Result) -> bytes:
    """Return Markdown for a step summary. The text is in <pre>, where GitHub reads no Markdown."""
    return f"\n### {headline(result)}\n\n<pre>{html.escape(text(result))}</pre>\n".encode()
