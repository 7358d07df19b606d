"""Serves the page's files."""

from importlib.resources import files

from fastapi import FastAPI, HTTPException, Response

HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    ),
    "cache-control": "no-cache",  # or an upgrade would mix old files with new
    "x-content-type-options": "nosniff",
}
MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}


def is_page(path: str) -> bool:
    return path == "/" or path.startswith("/static/")


def add_page(app: FastAPI) -> None:
    contents = {
        each.name: each.read_bytes() for each in files("warmstate.server").joinpath("static").iterdir()
    }

    async def file(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        return Response(contents[name], headers=HEADERS, media_type=MEDIA_TYPES.get(name.rpartition(".")[2]))

    async def index() -> Response:
        return await file("index.html")

    app.api_route("/", methods=["GET", "HEAD"])(index)
    app.get("/static/{name}")(file)
