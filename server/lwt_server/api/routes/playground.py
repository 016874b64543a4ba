"""The playground's files. They hold nothing of a user's, so they need no key."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Request, Response

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
FILES = {
    "/" if file.name == "index.html" else f"/playground/{file.name}": file
    for file in (files("lwt_server.api") / "playground").iterdir()
    if PurePath(file.name).suffix in _TYPES
}


def router() -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    async def page(request: Request) -> Response:
        file = FILES[request.scope["route"].path]
        kind = _TYPES[PurePath(file.name).suffix]
        return Response(file.read_bytes(), headers=_HEADERS, media_type=kind)

    for path in FILES:
        routes.add_api_route(path, page, methods=["GET", "HEAD"])
    return routes
