"""One result as terminal text, JSON, JUnit, HTML, a step summary or a picture."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from harness.causes import Cause
from harness.errors import BadInput, HarnessError, clear_errors
from harness.files import StrPath, write_bytes
from harness.formats.outputs import Output, guard, log_output, marked_output
from harness.report import data
from harness.verify.result import FAIL, Result

VERDICT_REPORTS = ("json", "junit", "html", "summary")  # the fields of `Reports` that hold one


@dataclass(frozen=True)
class Reports:
    """Where to write each report that was asked for."""

    json: StrPath | None = None
    junit: StrPath | None = None
    html: StrPath | None = None
    picture: StrPath | None = None
    summary: StrPath | None = None  # Markdown, appended as GitHub expects

    @property
    def outputs(self) -> list[Output]:
        """Each file, with the bytes that show an existing one to be ours and so replaceable."""
        marked = (
            (self.json, "a JSON report", b'"verdict"'),
            (self.junit, "a JUnit report", b"<testsuite"),
            (self.html, "an HTML report", b"--darknet:"),  # a colour in its style sheet
            (self.picture, "a PNG picture", b"\x89PNG"),
        )
        outputs = [marked_output(path, kind, mark) for path, kind, mark in marked if path]
        if self.summary:
            outputs.append(log_output(self.summary, b"<pre>"))
        return outputs

    def write(self, result: Result) -> None:
        """Write each report that was asked for. The summary is appended to its file."""
        if self.json:
            write_bytes(self.json, data.as_json(result))
        if self.junit:
            write_bytes(self.junit, data.as_junit(result))
        if self.summary:
            with open(self.summary, "ab") as file:
                file.write(data.as_summary(result))
        if self.html:
            from harness.report.page import as_html

            write_bytes(self.html, as_html(result))
        if self.picture:
            from harness.report.picture import as_png

            write_bytes(self.picture, as_png(result))

    @contextmanager
    def even_if_stopped(self) -> Iterator[None]:
        """Report a run that ends early as a failure, so that no older report's pass survives it."""
        try:
            with clear_errors():
                guard(self.outputs)
                yield
        except BaseException as error:
            self.write_stopped(error)
            raise

    def write_stopped(self, error: BaseException) -> None:
        """Write the error as a failure to each report that may be written.

        The picture is left out: it holds no verdict, and its path may be an image that was not
        read.
        """
        for kind in VERDICT_REPORTS:
            single = Reports(**{kind: getattr(self, kind)})
            with suppress(HarnessError, OSError):  # the first error is the one to show
                guard(single.outputs)
                single.write(_stopped(error))


def _stopped(error: BaseException) -> Result:
    if not isinstance(error, HarnessError):
        return Result(FAIL, cause=Cause.UNKNOWN, message="The run was interrupted.")
    cause = Cause.BAD_INPUT if isinstance(error, BadInput) else Cause.ENGINE_ERROR
    return Result(FAIL, cause=cause, message=str(error))
