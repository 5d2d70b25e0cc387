"""The chat page: one document, whose content security policy allows connections only to this server."""

import base64
import hashlib
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import HTMLResponse

PAGE_PATHS = ("/",)

_DIRECTORY = Path(__file__).with_suffix("")


def add_page(app: FastAPI) -> None:
    html, style, script = (
        (_DIRECTORY / f"chat.{suffix}").read_text(encoding="utf-8") for suffix in ("html", "css", "js")
    )
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace('<script type="module"></script>', f'<script type="module">{script}</script>')
    policy = (
        f"default-src 'none'; style-src {_format_hash_source(style)}; script-src {_format_hash_source(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )
    headers = {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}

    @app.api_route(PAGE_PATHS[0], methods=["GET", "HEAD"], include_in_schema=False)
    async def page() -> HTMLResponse:
        return HTMLResponse(html, headers=headers)


def _format_hash_source(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
