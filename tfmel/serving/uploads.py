"""Reading a multipart upload into memory, within limits."""

import asyncio
from collections.abc import AsyncGenerator
from typing import NamedTuple

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

FILES_FIELD = "files"
MAX_UPLOAD_BYTES = 100_000_000  # holds an uncompressed DICOM of 6000 x 4000 pixels
MAX_BODY_BYTES = MAX_UPLOAD_BYTES + 2**20  # with the multipart headers and the metadata
MAX_FILE_COUNT, MAX_FIELD_COUNT, MAX_FIELD_BYTES = 256, 8192, 1024
UPLOAD_TIMEOUT_SECONDS = 120
TOO_LARGE_MESSAGE = f"The upload exceeds the limit of {MAX_UPLOAD_BYTES // 10**6} MB. Send fewer or smaller files"
NO_FILES_MESSAGE = f"Send the images as multipart/form-data, as files in the field `{FILES_FIELD}`"


class Upload(NamedTuple):
    """The files of a request, and the values of each of its text fields."""

    file_names: list[str]
    contents: list[bytes]
    fields: dict[str, list[str]]


class InMemoryParser(MultiPartParser):
    """Starlette's own parser writes a file above 1 MB to a temporary file."""

    spool_max_size = MAX_BODY_BYTES


def check_headers(request: Request) -> None:
    """Refuse `request` before reading its body, if that is declared too large or is not multipart."""
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise HTTPException(413, TOO_LARGE_MESSAGE)
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(415, NO_FILES_MESSAGE)


async def stream_body(request: Request) -> AsyncGenerator[bytes]:
    """Yield the body of `request`. A chunked one declares no length, so the limit is applied here too."""
    byte_count = 0
    async for chunk in request.stream():
        if (byte_count := byte_count + len(chunk)) > MAX_BODY_BYTES:
            raise HTTPException(413, TOO_LARGE_MESSAGE)
        yield chunk


async def read_upload(request: Request) -> Upload:
    """Return the upload in `request`. Raises `HTTPException` if it is malformed, too large or has no file."""
    limits = {"max_files": MAX_FILE_COUNT, "max_fields": MAX_FIELD_COUNT, "max_part_size": MAX_FIELD_BYTES}
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
            form = await InMemoryParser(request.headers, stream_body(request), **limits).parse()
    except MultiPartException as error:
        raise HTTPException(400, error.message) from error
    except (TimeoutError, ClientDisconnect) as error:
        raise HTTPException(408, f"The upload did not finish within {UPLOAD_TIMEOUT_SECONDS} s") from error
    upload = Upload([], [], {})
    for name, value in form.multi_items():
        if isinstance(value, UploadFile) != (name == FILES_FIELD):
            raise HTTPException(422, NO_FILES_MESSAGE)
        if isinstance(value, UploadFile):
            upload.file_names.append(value.filename or "")
            upload.contents.append(await value.read())
            await value.close()
        else:
            upload.fields.setdefault(name, []).append(value)
    if not upload.contents:
        raise HTTPException(422, NO_FILES_MESSAGE)
    return upload
