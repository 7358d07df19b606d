"""How HTTP connections are kept."""

import uvicorn
from starlette.types import ASGIApp

IDLE_SECONDS = 120


def http_config(app: ASGIApp, shutdown_seconds: int) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        log_level="warning",
        lifespan="off",
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=shutdown_seconds,
    )
