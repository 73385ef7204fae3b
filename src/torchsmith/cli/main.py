"""The `torchsmith` command."""

import io
import sys
from itertools import takewhile

import click

from torchsmith.cli import completion
from torchsmith.cli.commands import (
    building,
    bundling,
    cache,
    diagnosing,
    exporting,
    ides,
    inspecting,
    models,
    sdks,
    source,
    wrapping,
)
from torchsmith.system.console import Console, run_to_exit
from torchsmith.system.errors import WouldInstall
from torchsmith.system.text import without_credentials


@click.group(
    commands=[
        building.run_command,
        building.build_command,
        building.test_command,
        wrapping.exec_command,
        wrapping.env_command,
        inspecting.debug_command,
        inspecting.profile_command,
        models.model,
        bundling.bundle_command,
        building.new_command,
        building.clean_command,
        cache.cache,
        sdks.sdk,
        exporting.flags_command,
        ides.ide_command,
        source.source,
        diagnosing.doctor_command,
        diagnosing.explain_command,
        diagnosing.check_command,
        completion.completion,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Start with: torchsmith run main.cpp",
)
@click.version_option(package_name="torchsmith")
def torchsmith() -> None:
    """Gets libtorch, and builds and runs C++ programs on it."""


def main() -> None:
    run_to_exit(_dispatch)


def _dispatch() -> int | None:
    try:
        status: int | None = torchsmith.main(prog_name="torchsmith", standalone_mode=False)
    except click.ClickException as error:
        # It may quote an address with its password.
        error.show(text := io.StringIO())
        click.echo(without_credentials(text.getvalue()), err=True, nl=False)
        return error.exit_code
    except click.Abort:
        raise KeyboardInterrupt from None
    except WouldInstall as plan:
        if "--json" in takewhile(lambda arg: arg != "--", sys.argv):
            from torchsmith.ops import documents

            Console().json(documents.WouldInstall(plan.wanted, list(plan.sources)))
        else:
            Console().lines([f"install {plan.wanted}", *(f"  try {source}" for source in plan.sources)])
        return 0
    return status
