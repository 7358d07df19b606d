"""warmstate: serving hybrid language models with an exact prefix cache."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from warmstate.errors import ContextLengthError, RequestError, WarmstateError

if TYPE_CHECKING:
    from warmstate.engine.api import Engine
    from warmstate.engine.results import Completion, Delta

__all__ = ["Completion", "ContextLengthError", "Delta", "Engine", "RequestError", "WarmstateError"]


def __getattr__(name: str) -> Any:
    # Late, so that `import warmstate.cache` stays light.
    if name not in __all__:
        raise AttributeError(f"module 'warmstate' has no attribute {name!r}")
    return getattr(
        import_module("warmstate.engine.api" if name == "Engine" else "warmstate.engine.results"), name
    )
