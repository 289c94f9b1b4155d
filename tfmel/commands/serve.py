"""`tfmel serve`: a web page and an HTTP API on 127.0.0.1."""

from importlib.util import find_spec

from tfmel.commands.load import load
from tfmel.utils.errors import UserError
from tfmel.utils.files import PathLike
from tfmel.utils.logs import logger

SERVER_MODULES = ("fastapi", "uvicorn", "python_multipart")


def serve(run: PathLike, *, port: int = 8000, device: str = "auto", backend: str = "auto") -> None:
    """Serve a model until interrupted.

    Args:
        run: The directory of a run of `train`, `tabular` or `blend`, or of an export.
        port: The port on 127.0.0.1. With 0, a free one is chosen.
        device: `auto`, `tpu`, `gpu` or `cpu`.
        backend: As in `load`.

    Example:
        >>> tfmel.serve("runs/b0", port=8080)
    """
    if not all(map(find_spec, SERVER_MODULES)):
        raise UserError("`serve` needs its extra: pip install 'fastapi>=0.171' uvicorn python-multipart")
    from tfmel.serving.app import create_app
    from tfmel.serving.server import HOST, open_socket, run_server

    with open_socket(port) as listener:  # a port in use is reported before the model loads
        app = create_app(load(run, device=device, backend=backend))
        logger.info(f"Serving {run} at http://{HOST}:{listener.getsockname()[1]}/ until Ctrl-C")
        run_server(app, listener)
