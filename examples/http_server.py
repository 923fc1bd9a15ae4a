"""An HTTP server that upscales images. It needs `pip install fastapi uvicorn`.

    python examples/http_server.py [MODEL [PORT]]
    curl --data-binary @small.jpg -o large.png http://127.0.0.1:8000/upscale

It has no authentication, so it listens on loopback only. To publish it, put a reverse proxy in front.
"""

import asyncio
import io
import sys

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from PIL import Image, ImageOps

from sdk import InputError, InputTypeError, Upscaler

MAX_UPLOAD_BYTES = 20_000_000
MAX_PIXELS = 4_000_000
"""A small file can decode to a huge image, so the byte limit is not enough."""
MAX_CONCURRENT_IMAGES = 3
MAX_CONNECTIONS = 32


def upscale_file(upscaler: Upscaler, data: bytes) -> bytes:
    """Return the PNG of an upscaled PNG, JPEG or WebP file."""
    try:
        image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "WEBP"))
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image = ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        raise HTTPException(413, f"The image has more than {MAX_PIXELS:,} pixels.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise HTTPException(400, "The request body is not a complete PNG, JPEG or WebP file.") from error
    if image.mode == "CMYK":
        raise HTTPException(400, "The image is CMYK, which PNG cannot hold. Convert it to RGB.")
    try:
        result = upscaler.run(image)
    except (InputError, InputTypeError) as error:
        raise HTTPException(400, str(error)) from error
    result.save(output := io.BytesIO(), "PNG", compress_level=1, icc_profile=image.info.get("icc_profile"))
    return output.getvalue()


def create_app(upscaler: Upscaler) -> FastAPI:
    """Return the application. Its requests share `upscaler`, which is thread-safe."""
    app, semaphore = FastAPI(title="sr-sdk", docs_url=None, redoc_url=None), asyncio.Semaphore(MAX_CONCURRENT_IMAGES)

    @app.post("/upscale")
    async def upscale_request(request: Request) -> Response:
        data = bytearray()
        async for chunk in request.stream():  # A chunked request has no Content-Length to check.
            data += chunk
            if len(data) > MAX_UPLOAD_BYTES:
                raise HTTPException(413, f"The upload is larger than {MAX_UPLOAD_BYTES:,} bytes.")
        async with semaphore:
            return Response(await asyncio.to_thread(upscale_file, upscaler, bytes(data)), media_type="image/png")

    return app


def main(model: str = "dtsn_x4", port: str = "8000") -> None:
    with Upscaler(model) as upscaler:
        uvicorn.run(create_app(upscaler), host="127.0.0.1", port=int(port), limit_concurrency=MAX_CONNECTIONS)


if __name__ == "__main__":
    main(*sys.argv[1:])
