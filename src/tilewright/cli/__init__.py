"""The `tilewright` command. docs/cli.md is its manual."""

from typing import Annotated

import typer

import tilewright as tw
from tilewright.cli.demo import demo
from tilewright.cli.device import check_device
from tilewright.cli.exporting import export
from tilewright.cli.machine import cache, targets
from tilewright.cli.planning import plan, run
from tilewright.cli.profiling import profile
from tilewright.cli.terminal import reporting_mistakes

__all__ = ["app"]

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tilewright {tw.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Plan, profile, run and export tensor kernels, for this CPU and for Ascend chips."""


# A negative number must pass as an argument. `calls.parse` refuses the options that this lets through.
_TAKES_A_CALL = {"ignore_unknown_options": True}

app.command()(reporting_mistakes(demo))
app.command(context_settings=_TAKES_A_CALL)(reporting_mistakes(plan))
app.command(context_settings=_TAKES_A_CALL)(reporting_mistakes(profile))
app.command(context_settings=_TAKES_A_CALL)(reporting_mistakes(run))
app.command(context_settings=_TAKES_A_CALL)(reporting_mistakes(export))
app.command()(reporting_mistakes(check_device))
app.command()(reporting_mistakes(targets))
app.command()(reporting_mistakes(cache))
