"""What the port answers while the model loads. It needs no key, so a stage names no file."""

from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from warmstate.system.progress import Stage

RETRY_SECONDS = "2"


class Loading:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stage = self._stage.text
        message = f"Loading model: {stage}"
        headers = {"retry-after": RETRY_SECONDS}
        response: Response
        if scope["path"] == "/":
            response = PlainTextResponse(message, 503, headers | {"refresh": RETRY_SECONDS})
        else:  # an error as llama-server, OpenAI and Anthropic all read one
            error = {"message": message, "type": "unavailable_error", "code": 503}
            body = {"type": "error", "error": error, "status": "loading", "stage": stage}
            response = JSONResponse(body, 503, headers)
        scope["record"].end("refused" if scope["method"] == "POST" else "finished", f"503, {message}")
        await response(scope, receive, send)
