"""Running the application on the loopback interface."""

import socket
import threading
from contextlib import suppress
from typing import Any

import uvicorn

from tfmel.utils.errors import UserError

HOST, MAX_PORT = "127.0.0.1", 65535
SHUTDOWN_TIMEOUT_SECONDS = 5


def open_socket(port: int) -> socket.socket:
    """Return a socket that listens on `port` of `HOST`, or on a free port if that is 0."""
    if not 0 <= port <= MAX_PORT:
        raise UserError(f"--port must be from 0 to {MAX_PORT}, not {port}")
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        raise UserError(f"Cannot listen on port {port}: {error.strerror}. Choose another --port, or 0") from error


def create_server(app: Any) -> uvicorn.Server:
    """Return a server for `app` that logs no request."""
    options: dict[str, Any] = {"log_config": None, "access_log": False, "proxy_headers": False, "ws": "none"}
    return uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS, **options))


def run_server(app: Any, listener: socket.socket) -> None:
    """Serve `app` on `listener` until interrupted."""
    server = create_server(app)
    # In its own thread, since a notebook's main thread already runs an event loop.
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        with suppress(KeyboardInterrupt):
            thread.join()
    finally:
        server.should_exit = True
        thread.join()
