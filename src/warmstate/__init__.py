"""warmstate serves hybrid language models with an exact prefix cache."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from warmstate.errors import ContextLengthError, RequestError, WarmstateError

if TYPE_CHECKING:
    from warmstate.api.engine import Engine
    from warmstate.api.results import Completion, Delta

__all__ = ["Completion", "ContextLengthError", "Delta", "Engine", "RequestError", "WarmstateError"]


def __getattr__(name: str) -> Any:
    # The import is late, so that `import warmstate.cache` stays light.
    if name not in __all__:
        raise AttributeError(f"module 'warmstate' has no attribute {name!r}")
    return getattr(
        import_module("warmstate.api.engine" if name == "Engine" else "warmstate.api.results"), name
    )
