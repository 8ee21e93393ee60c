"""GET /status and GET /status.json."""

import asyncio
import base64
import hashlib
import logging
from collections.abc import AsyncIterator
from importlib import resources

from aiohttp import web
from msgspec.json import encode

from kvrelay_router import fleet
from kvrelay_router.api.status.events import RecentEvents
from kvrelay_router.api.status.report import Reporter
from kvrelay_router.gateway import Gateway


def add_status_routes(app: web.Application, gateway: Gateway) -> None:
    events = RecentEvents()
    reporter = Reporter(gateway, events)
    html, policy = _assemble_page()
    headers = {
        "Cache-Control": "no-store",
        "X-Content-Type-Options": "nosniff",
        "Content-Security-Policy": policy,
    }

    async def page(_: web.Request) -> web.Response:
        return web.Response(text=html, content_type="text/html", headers=headers)

    async def report(_: web.Request) -> web.Response:
        return web.Response(body=encode(reporter.report()), content_type="application/json", headers=headers)

    async def observe(_: web.Application) -> AsyncIterator[None]:
        sampler = asyncio.create_task(reporter.sample_flows())
        yield
        sampler.cancel()
        log.removeHandler(events)

    log = logging.getLogger(fleet.__name__)
    log.addHandler(events)
    app.cleanup_ctx.append(observe)
    app.router.add_get("/status", page)
    app.router.add_get("/status.json", report)


def _assemble_page() -> tuple[str, str]:
    """One document, and a policy under which only its own script runs and nothing else is loaded."""
    folder = resources.files("kvrelay_router.api.status")
    html, style, script = ((folder / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    html = html.replace("<style>", f"<style>{style}").replace("<script>", f"<script>{script}")
    return html, (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    )


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
