"""Show the models that a running server has loaded."""

import argparse
import time
from datetime import datetime

from warmstate.cli.flags import Group
from warmstate.cli.remote import Remote, add_server_flags
from warmstate.cli.tables import print_table
from warmstate.system.sizes import format_size

YEAR_SECONDS = 365 * 86_400


def configure(parser: argparse.ArgumentParser) -> None:
    add_server_flags(Group(parser, "options"))


def run(arguments: argparse.Namespace) -> None:
    rows = [
        (each["name"], format_size(each["size"]), str(each["context_length"]), _until(each["expires_at"]))
        for each in Remote.of(arguments).ask("/api/ps")["models"]
    ]
    print_table([("NAME", "SIZE", "CONTEXT", "UNLOADS"), *rows])


def _until(expiry: str) -> str:
    seconds = max(0.0, datetime.fromisoformat(expiry).timestamp() - time.time())
    if seconds > YEAR_SECONDS:
        return "when its room is needed"
    return f"in {seconds:.0f} s" if seconds < 100 else f"in {seconds / 60:.0f} min"
