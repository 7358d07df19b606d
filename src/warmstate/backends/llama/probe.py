"""This child process looks for a GPU, and checks that llama.cpp can load a model, but reads no weight."""

from pathlib import Path

from warmstate.backends.llama.installation import Probe
from warmstate.errors import first_line
from warmstate.system.children import connect_to_parent


def _probe(model: str) -> Probe:
    try:
        from warmstate.backends.llama.library import Library
        from warmstate.backends.llama.weights import Offload, Weights

        library = Library()
        gpus = library.gpus()
        if gpus and model:
            Weights(library, Path(model), Offload(), headers_only=True)
    except Exception as error:
        return Probe(problem=first_line(error))
    return Probe(
        bool(gpus), gpu_bytes=sum(library.free_bytes(gpu) for gpu in gpus if not gpu.uses_main_memory)
    )


if __name__ == "__main__":
    (connection,), (path,) = connect_to_parent()
    connection.send(_probe(path))
