"""One result as terminal text, JSON, JUnit, HTML, a step summary or a picture."""

from typing import TypedDict

from harness.files import StrPath, write_bytes
from harness.report import data
from harness.verify.result import Result


class ReportOptions(TypedDict, total=False):
    json: StrPath | None
    junit: StrPath | None
    html: StrPath | None
    picture: StrPath | None
    summary: StrPath | None  # Markdown, appended as GitHub expects


def paths(options: ReportOptions) -> list[StrPath | None]:
    return [options.get(name) for name in ReportOptions.__annotations__]  # type: ignore[misc]


def write(result: Result, options: ReportOptions) -> None:
    if path := options.get("json"):
        write_bytes(path, data.as_json(result))
    if path := options.get("junit"):
        write_bytes(path, data.as_junit(result))
    if path := options.get("html"):
        from harness.report.page import as_html

        write_bytes(path, as_html(result))
    if path := options.get("picture"):
        from harness.report.picture import as_png

        write_bytes(path, as_png(result))
    if path := options.get("summary"):
        with open(path, "ab") as file:
            file.write(data.as_summary(result))
