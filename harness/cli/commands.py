"""The commands. Results go to standard output."""

from typing import TYPE_CHECKING, Any

import click

import harness
from harness.cli import options as shared
from harness.cli import values
from harness.console import printable, show
from harness.errors import BadInput
from harness.facts import Claim, claim_lines

if TYPE_CHECKING:
    from harness.verify.result import Result

_MISMATCH = 1  # the exit code
_VERDICT_COLOURS = {"pass": "green", "fail": "red", "unvalidated": "yellow"}


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Keep only the options that were typed, which leaves the defaults to the Python functions."""
    return {name: value for name, value in options.items() if value not in (None, ())}


def _print(*lines: str) -> None:
    for line in lines:
        show(printable(line))


def show_verdict(text: str, headline: str, verdict: str) -> None:
    """Print a result's text, with its headline in bold and in the verdict's colour."""
    styled = click.style(headline, _VERDICT_COLOURS.get(verdict), bold=True)
    show(text.replace(headline, styled))


def _show_result(result: "Result") -> None:
    from harness.report.text import headline, text

    show_verdict(text(result), headline(result), result.verdict)


def _show_assumed(claims: list[Claim]) -> None:
    _print(*(f"Assumed: {line}" for line in claim_lines(claims)))


def exit_code(is_good: bool) -> int:
    return 0 if is_good else _MISMATCH


class Reporting(click.Command):
    """A command that writes its reports even for a mistyped option, so no older pass survives."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse as click does, but record a usage error in the reports that were asked for."""
        typed = list(args)
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            from harness.report import VERDICT_REPORTS, Reports

            lenient = self.make_context(
                self.name, typed, resilient_parsing=True, ignore_unknown_options=True
            )
            reports = Reports(**{kind: lenient.params.get(kind) for kind in VERDICT_REPORTS})
            reports.write_stopped(BadInput(error.format_message()))
            raise


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="darknet-harness")
def cli() -> None:
    """Convert PyTorch models to Darknet weights, and prove the result in real darknet.

    Exit codes: 0 agreed, 1 mismatch, 2 bad input, 3 the engine could not be built or run.
    """


@cli.command(cls=Reporting)
@shared.CHECK
def demo(**options: Any) -> int:
    """Check the built-in detector, and draw its boxes."""
    options["picture"] = options["picture"] or "demo.png"
    result = harness.demo(**given(options))
    _show_result(result)
    _print(f"Both sides' boxes are drawn in {options['picture']}.")
    return exit_code(result.passed)


@cli.command(cls=Reporting)
@click.argument("checkpoint", required=False)
@shared.CFG
@shared.CHECK
def check(**options: Any) -> int:
    """Convert, run darknet, and compare boxes and layers with PyTorch."""
    result = harness.check(**given(options))
    _show_result(result)
    return exit_code(result.passed)


@cli.command(cls=Reporting)
@click.argument("source")
@shared.CFG
@shared.path(
    "-o",
    "--output",
    required=True,
    help="A .weights or .onnx file; on the way back, .pth or .safetensors.",
)
@shared.VERBATIM
@shared.FOR_TRAINING
@shared.path(
    "--template", help="On the way back, keep this checkpoint's key names and other entries."
)
@shared.NAMES
@shared.SOURCE
@shared.ONNX
def convert(**options: Any) -> int:
    """Turn a checkpoint into .weights, or .weights into a checkpoint or ONNX."""
    done = harness.convert(**given(options))
    if done.result is not None:
        _show_result(done.result)
        _print(f"Wrote {done.output}." if done else "Nothing was written.")
        return exit_code(bool(done))
    _print(*done.notes)
    _show_assumed(done.assumed)
    _print(f"Wrote {done.output}: {len(done.layers)} layers with weights.")
    return 0


@cli.command(cls=Reporting)
@click.argument("checkpoint", required=False)
@shared.path("--cfg", help="With a .weights file: write that pair again, for --target.")
@click.option(
    "--size", type=values.size, metavar="WxH", help="The input's size. Default: as trained."
)
@click.option("--channels", type=int, help="The input's channels. Default: the model's.")
@shared.STEM
@shared.TARGET
@shared.FOR_TRAINING
@shared.MODEL
@shared.UNTRAINED
@click.option("--anchors", type=values.numbers, metavar="W,H,...", help="In pixels, as in a cfg.")
@click.option(
    "--masks", type=values.masks, metavar="3,4,5/0,1,2", help="For each head in the model's order."
)
@click.option("--decode", type=shared.choice("v3", "v5"), help="How raw heads become boxes.")
@click.option("--scale-xy", type=float, help="The heads' scale_x_y.")
@click.option(
    "--softmax/--no-softmax",
    default=None,
    help="Whether class scores are a softmax. Default: if a classifier has names.",
)
@click.option("--raw", is_flag=True, help="End at the last convolutions, for your code to decode.")
@shared.NAMES
@click.option("--validate/--no-validate", default=True, help="Run the export in an engine.")
@shared.RUN
def export(**options: Any) -> int:
    """Write a pickled model or your nn.Module as a cfg and weights, and validate them."""
    done = harness.export(**given(options))
    _show_result(done.report)
    _print(f"Wrote {done.cfg} and {done.weights}." if done else "Nothing was written.")
    return exit_code(bool(done))


@cli.command()
@click.argument("source")
@shared.CFG
@shared.STEM
@click.option("--channels", type=int, help="The new number of input channels.")
@click.option(
    "--fill",
    type=shared.choice("zeros", "normal", "mean", "repeat"),
    help="Their kernels. Default: zeros.",
)
@click.option(
    "--channel-order", type=values.indices, metavar="2,1,0", help="Select or reorder the old ones."
)
@click.option(
    "--keep-classes",
    type=values.words,
    metavar="0,2,16",
    help="By number or name, in the new order.",
)
@click.option("--classes", type=int, help="The new number of classes.")
@shared.NAMES
@click.option("--new-names", type=values.words, metavar="A,B", help="Names for the added classes.")
@click.option("--layers", type=values.indices, metavar="0-9,14", help="Take only these layers.")
@click.option(
    "--cutoff", type=int, help="Take the layers below this one, as `darknet partial` does."
)
@shared.path("--into", help="Put them into this other cfg, at the same indices.")
@shared.path("--rest", help="Take the other layers from here. Default: initialise them.")
@click.option(
    "--target", type=shared.choice(*shared.DARKNETS), help="The fork that will train the files."
)
@shared.FOR_TRAINING
@click.option("--seed", type=int, help="For all that is random. Default: 0.")
@shared.SOURCE
def adapt(**options: Any) -> int:
    """Change a model's input channels or classes, or take some of its layers."""
    done = harness.adapt(**given(options))
    _show_assumed(done.assumed)
    with_names = ", with names" if done.names else ""
    _print(*done.notes, f"Wrote {done.cfg} and {done.weights}{with_names}.")
    return 0


@cli.command()
@click.argument("file")
@shared.path("--cfg", help="Say whether the file fits this cfg.")
@shared.ENTRY
def inspect(**options: Any) -> int:
    """Show what a cfg, a .weights file or a checkpoint holds."""
    found = harness.inspect(**options)
    _print(str(found))
    if found.kind == "weights" and not (found.cfg or found.problem):
        _print("Pass --cfg to see its layers.")
    return exit_code(not found.problem)


@cli.command()
@shared.BUILD
def build(**options: Any) -> int:
    """Build darknet now, instead of at the first check."""
    ready = harness.build(**options)
    _print(*ready.notes, f"Ready ({ready.name}): {ready.build}")
    return 0
