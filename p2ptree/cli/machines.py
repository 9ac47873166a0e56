"""`p2ptree machines`."""

from p2ptree.cli import options
from p2ptree.cli.output import columns, show, show_json


def machines(as_json: options.Json = False) -> None:
    """List the catalogue: machines that any command takes by name.

    \b
    Examples:
      p2ptree machines
      p2ptree machines --json
    """
    from p2ptree.report.terminal import definitions
    from p2ptree.topology import MACHINES

    if as_json:
        show_json({"machines": [{"name": name, "description": text} for name, text in MACHINES.items()]})
    else:
        show("\n".join(definitions(MACHINES.items(), columns(), indent="")))
