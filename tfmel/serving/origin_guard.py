"""Keeping other web sites away from a server on the loopback interface."""

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LOOPBACK_HOSTS = ("127.0.0.1", "localhost")
RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",  # a response holds thumbnails, which a browser would otherwise write to disk
}


def find_header_error(headers: Headers) -> str | None:
    """Return the reason to refuse a request with `headers`, or None.

    The Host reveals a site whose name resolves to 127.0.0.1, and the Origin a form or script of another site. The port
    is free, so that a forwarded one works.
    """
    host = headers.get("host", "").lower()
    if host.partition(":")[0] not in LOOPBACK_HOSTS:
        return f"The Host header must be {' or '.join(LOOPBACK_HOSTS)}. From another machine, forward the port with SSH"
    if headers.get("origin", f"http://{host}").lower() != f"http://{host}":
        return "Requests from another Origin are refused. Use the server's own page, or a client that is not a browser"
    return None


class OriginGuard:
    """ASGI middleware that applies `find_header_error`, and adds `RESPONSE_HEADERS` to every response."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(RESPONSE_HEADERS)
            await send(message)

        error = find_header_error(Headers(scope=scope)) if scope["type"] == "http" else None
        app = JSONResponse({"detail": error}, 403) if error else self.app
        await app(scope, receive, send_with_headers)
