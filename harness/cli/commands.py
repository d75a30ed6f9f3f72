"""The commands. Results go to standard output."""

from typing import TYPE_CHECKING, Any

import click

import harness
from harness.cli import options as o
from harness.console import printable, show
from harness.errors import BadInput
from harness.facts import claim_lines

if TYPE_CHECKING:
    from harness.verify.result import Result


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Leave the defaults to the Python functions."""
    return {name: value for name, value in options.items() if value not in (None, ())}


def _print(*lines: str) -> None:
    for line in lines:
        show(printable(line))


def _verdict(result: "Result") -> int:
    from harness.report.text import headline, text

    head = headline(result)
    colour = {"pass": "green", "fail": "red"}.get(result.verdict, "yellow")
    show(text(result).replace(head, click.style(head, colour, bold=True)))
    return 0 if result.passed else 1


class Reporting(click.Command):
    """A mistyped option must not leave an older report's pass in place."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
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
@o.CHECK
def demo(**options: Any) -> int:
    """Check the built-in detector, and draw its boxes."""
    options["picture"] = options["picture"] or "demo.png"
    code = _verdict(harness.demo(**given(options)))
    _print(f"Both sides' boxes are drawn in {options['picture']}.")
    return code


@cli.command(cls=Reporting)
@click.argument("checkpoint", required=False)
@o.CFG
@o.CHECK
def check(**options: Any) -> int:
    """Convert, run darknet, and compare boxes and layers with PyTorch."""
    return _verdict(harness.check(**given(options)))


@cli.command(cls=Reporting)
@click.argument("source")
@o.CFG
@o.path(
    "-o",
    "--output",
    required=True,
    help="A .weights or .onnx file; on the way back, .pth or .safetensors.",
)
@o.VERBATIM
@o.FOR_TRAINING
@o.path("--template", help="On the way back, keep this checkpoint's key names and other entries.")
@o.NAMES
@o.SOURCE
@o.ONNX
def convert(**options: Any) -> int:
    """Turn a checkpoint into .weights, or .weights into a checkpoint or ONNX."""
    done = harness.convert(**given(options))
    if done.result is not None:
        _verdict(done.result)
        _print(f"Wrote {done.output}." if done else "Nothing was written.")
        return 0 if done else 1
    _print(*done.notes, *(f"Assumed: {line}" for line in claim_lines(done.assumed)))
    _print(f"Wrote {done.output}: {len(done.layers)} layers with weights.")
    return 0


@cli.command(cls=Reporting)
@click.argument("checkpoint", required=False)
@o.path("--cfg", help="With a .weights file: write that pair again, for --target.")
@click.option("--size", type=o.size, metavar="WxH", help="The input's size. Default: as trained.")
@click.option("--channels", type=int, help="The input's channels. Default: the model's.")
@o.STEM
@o.TARGET
@o.FOR_TRAINING
@o.MODEL
@o.UNTRAINED
@click.option("--anchors", type=o.numbers, metavar="W,H,...", help="In pixels, as in a cfg.")
@click.option(
    "--masks", type=o.masks, metavar="3,4,5/0,1,2", help="For each head in the model's order."
)
@click.option("--decode", type=o.choice("v3", "v5"), help="How raw heads become boxes.")
@click.option("--scale-xy", type=float, help="The heads' scale_x_y.")
@click.option(
    "--softmax/--no-softmax",
    default=None,
    help="Whether class scores are a softmax. Default: if a classifier has names.",
)
@click.option("--raw", is_flag=True, help="End at the last convolutions, for your code to decode.")
@o.NAMES
@click.option("--validate/--no-validate", default=True, help="Run the export in an engine.")
@o.RUN
def export(**options: Any) -> int:
    """Write a pickled model or your nn.Module as a cfg and weights, and validate them."""
    done = harness.export(**given(options))
    if done.result is None:
        _print(*done.notes)
    elif _verdict(done.result):
        _print("Nothing was written.")
        return 1
    _print(f"Wrote {done.cfg} and {done.weights}.")
    return 0


@cli.command()
@click.argument("source")
@o.CFG
@o.STEM
@click.option("--channels", type=int, help="The new number of input channels.")
@click.option(
    "--fill",
    type=o.choice("zeros", "normal", "mean", "repeat"),
    help="Their kernels. Default: zeros.",
)
@click.option(
    "--channel-order", type=o.indices, metavar="2,1,0", help="Select or reorder the old ones."
)
@click.option(
    "--keep-classes", type=o.words, metavar="0,2,16", help="By number or name, in the new order."
)
@click.option("--classes", type=int, help="The new number of classes.")
@o.NAMES
@click.option("--new-names", type=o.words, metavar="A,B", help="Names for the added classes.")
@click.option("--layers", type=o.indices, metavar="0-9,14", help="Take only these layers.")
@click.option(
    "--cutoff", type=int, help="Take the layers below this one, as `darknet partial` does."
)
@o.path("--into", help="Put them into this other cfg, at the same indices.")
@o.path("--rest", help="Take the other layers from here. Default: initialise them.")
@click.option("--target", type=o.choice(*o.FORKS[:3]), help="The fork that will train the files.")
@o.FOR_TRAINING
@click.option("--seed", type=int, help="For all that is random. Default: 0.")
@o.SOURCE
def adapt(**options: Any) -> int:
    """Change a model's input channels or classes, or take some of its layers."""
    done = harness.adapt(**given(options))
    _print(*done.notes, f"Wrote {done.cfg} and {done.weights}{', with names' * bool(done.names)}.")
    return 0


@cli.command()
@click.argument("file")
@o.path("--cfg", help="Say whether the file fits this cfg.")
@o.ENTRY
def inspect(**options: Any) -> int:
    """Show what a cfg, a .weights file or a checkpoint holds."""
    found = harness.inspect(**options)
    table = [found.columns, *found.rows] if found.rows else []
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    _print(*("  ".join(map(str.ljust, row, widths)).rstrip() for row in table), *found.notes)
    _print(*filter(None, [found.problem]))
    return 1 if found.problem else 0


@cli.command()
@o.BUILD
def build(**options: Any) -> int:
    """Build darknet now, instead of at the first check."""
    about = harness.build(**options)
    _print(*about.notes, f"Ready ({about.name}): {about.build}")
    return 0
