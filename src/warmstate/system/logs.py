"""This module sets up the log of a command, and of its worker."""

import logging


def log_to_stderr(level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    log = logging.getLogger("warmstate")
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(level)
