"""`edge check`: loads models without serving them."""

import rich_click as click

from edge.tools.check import check


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option(
    "--state-dir",
    metavar="DIR",
    envvar="EDGE_STATE_DIR",
    help="Keep archives and TensorRT engines here, for a server with the same flag. Default: a temporary folder.",
)
def command(paths: tuple[str, ...], state_dir: str | None) -> int:
    """Load models without serving them.

    It prints each version's signature, device, batching verdict, known answers and settings. The exit status is 1 if
    any cannot load. A PATH is as for `edge serve`.
    """
    return int(not check(paths, state_dir))
