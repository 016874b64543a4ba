"""The playground's files. They hold nothing of a user's, so they need no key."""

from pathlib import PurePath

from fastapi import APIRouter, Request, Response

from lwt_server.api.playground import FILES, MEDIA_TYPES

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def router() -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    async def page(request: Request) -> Response:
        file = FILES[request.scope["route"].path]
        kind = MEDIA_TYPES[PurePath(file.name).suffix]
        return Response(file.read_bytes(), headers=_HEADERS, media_type=kind)

    for path in FILES:
        routes.add_api_route(path, page, methods=["GET", "HEAD"])
    return routes
