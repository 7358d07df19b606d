"""Collects the figures that `/v1/cache`, `/metrics` and `Engine.cache_info` give."""

import math

from warmstate.cache.accounts import accounts, accounts_under
from warmstate.core.messages import Status
from warmstate.core.scheduler.scheduler import Scheduler


def whole_status(scheduler: Scheduler) -> Status:
    """Returns the figures of the whole core. It is cheap enough to call in every step."""
    status: Status = accounts(scheduler.cache)
    status["running"] = len(scheduler.running)
    status["waiting"] = len(scheduler.waiting.requests)
    status["pending_prewarms"] = len(scheduler.prewarms)
    status["counts"] = dict(+scheduler.cache.counts)
    if disk := scheduler.disk:
        status["disk_bytes"] = disk.index.used_bytes
        status["disk_limit_bytes"] = disk.limit_bytes
        status["disk_written_today_bytes"] = disk.written_today_bytes
        status["disk_entries"] = len(disk.index.ends)
        status["disk_pending"] = int(disk.busy or disk.next_write_time < math.inf)
        status["disk_writable"] = int(disk.writable)
    return status


def status_under(scheduler: Scheduler, salt_prefix: str) -> Status:
    """Returns figures that no work under other salts moves. Events and disk files have no known owner."""
    status: Status = accounts_under(scheduler.cache, salt_prefix)
    queues = {
        "running": scheduler.running,
        "waiting": scheduler.waiting.requests,
        "pending_prewarms": list(scheduler.prewarms),
    }
    for name, requests in queues.items():
        status[name] = sum(request.salt.startswith(salt_prefix) for request in requests)
    status["counts"] = {}
    return status
