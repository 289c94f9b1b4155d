"""The routes of the page and of the HTTP API."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from tfmel.inference.loaded_predictor import LoadedPredictor
from tfmel.metrics.decisions import DEFAULT_SENSITIVITY
from tfmel.serving.origin_guard import OriginGuard
from tfmel.serving.schemas import ErrorBody, ModelDescription, PredictionRow, describe_request_body
from tfmel.serving.service import PredictionService
from tfmel.serving.uploads import check_headers, read_upload
from tfmel.utils.errors import UserError
from tfmel.utils.version import __version__

STATIC_DIRECTORY = Path(__file__).with_name("static")
MAX_ACTIVE_REQUESTS = 4  # the others wait with their bodies unread, which bounds the memory
ERRORS = {
    400: "The multipart body is malformed, or has too many parts",
    403: "The Host or Origin header names another site",
    408: "The upload did not finish in time",
    413: "The upload is too large",
    415: "The body is not multipart/form-data",
    422: "An image is unreadable, or a parameter or field is invalid",
}


async def respond_to_error(_: Request, error: Exception) -> JSONResponse:
    """Return a `UserError` or an invalid query parameter as one line."""
    if isinstance(error, RequestValidationError):
        return JSONResponse({"detail": "; ".join(f"{item['loc'][-1]}: {item['msg']}" for item in error.errors())}, 422)
    return JSONResponse({"detail": str(error)}, 422)


def create_app(predictor: LoadedPredictor) -> FastAPI:
    """Return the application that serves `predictor`."""
    service, semaphore = PredictionService(predictor), asyncio.Semaphore(MAX_ACTIVE_REQUESTS)
    app = FastAPI(
        title="tfmel",
        version=__version__,
        summary=f"Scores images for the task {predictor.task.describe()}",
        docs_url=None,  # Swagger UI and ReDoc load their scripts from a CDN
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers={UserError: respond_to_error, RequestValidationError: respond_to_error},
    )
    app.add_middleware(OriginGuard)
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))
    responses: dict[int | str, Any] = {code: {"model": ErrorBody, "description": text} for code, text in ERRORS.items()}

    @app.get("/", include_in_schema=False)
    async def get_page() -> FileResponse:
        return FileResponse(STATIC_DIRECTORY / "index.html")

    @app.get("/model")
    async def describe_model() -> ModelDescription:
        """Return the model's classes, thresholds and metadata fields."""
        return service.description

    @app.post("/predict", responses=responses, openapi_extra=describe_request_body(service.fields))
    async def predict(
        request: Request,
        sensitivity: Annotated[
            float | None, Query(description=f"Sets the threshold of the call. Defaults to {DEFAULT_SENSITIVITY}")
        ] = None,
        threshold: Annotated[float | None, Query(description="A threshold on `target`, instead")] = None,
        overlay: Annotated[bool, Query(description="Whether to add `overlay`")] = False,
    ) -> list[PredictionRow]:
        """Score the uploaded images, and return a row for each, in order. Nothing is stored."""
        check_headers(request)
        async with semaphore:
            upload = await read_upload(request)
            return await run_in_threadpool(service.predict, upload, sensitivity, threshold, overlay)

    return app
