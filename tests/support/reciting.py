"""A real server whose worker recites scripted replies. Only the sampler's choice is replaced.

A prompt names its script. The reply is chosen by how many tool results follow that name, so a script is a
whole tool loop. Like a model, the worker writes only what the grammar allows, and fails where the script is
forbidden. An unruly script goes on regardless, as a model does in a thought.
"""

import json
import secrets
import sys
import tempfile
from pathlib import Path

from tests.support.servers import Server


class RecitingServer(Server):
    def __init__(self, model, *flags):
        self._scripts = tempfile.TemporaryDirectory()
        super().__init__(
            model, *flags, program=[sys.executable, "-m", "tests.support.recital", self._scripts.name]
        )

    def script(self, *replies, unruly=False):
        """Returns the words that ask for it."""
        name = secrets.token_hex(8)
        Path(self._scripts.name, name).write_text(json.dumps({"replies": replies, "unruly": unruly}))
        return f"Follow script {name}."

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self._scripts.cleanup()


def pydantic_ai_model(server, protocol):
    """Returns a Pydantic AI model that reaches the server through the protocol's official client."""
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if protocol == "messages":
        return AnthropicModel("local", provider=AnthropicProvider(base_url=server.url, api_key="none"))
    kind = OpenAIChatModel if protocol == "chat" else OpenAIResponsesModel
    return kind("local", provider=OpenAIProvider(base_url=f"{server.url}/v1", api_key="none"))
