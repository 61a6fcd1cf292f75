"""The control page. Its templates read through the API's operations, and its forms call them. It has no script."""

import hmac
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from aiohttp import web
from cachetools import TTLCache

from chatspan.core.base import readable
from chatspan.core.base.caches import expiring
from chatspan.core.store import StoreUnavailable

from . import Done, NotFound, times
from .api import Api
from .why import NOTHING_FOUND

if TYPE_CHECKING:
    from jinja2 import Environment

NAVIGATION = {
    "Overview": [""],
    "Events": ["events", "trace"],
    "Sessions": ["sessions", "session"],
    "Approvals": ["approvals"],
    "Pairing": ["pairing"],
    "Dead letters": ["letters", "letter"],
    "Cron": ["cron"],
    "Plugins": ["plugins"],
}
PAGES = [page for pages in NAVIGATION.values() for page in pages]
_VISIT_SECONDS = 12 * 3600
_MAX_VISITS = 100
_POLICY = "default-src 'none'; style-src 'nonce-{}'; img-src data:; form-action 'self'; frame-ancestors 'none'"


@dataclass
class Visit:
    """A browser that has signed in."""

    proof: str = field(default_factory=secrets.token_urlsafe)
    """Every form sends it back. A cookie alone would also come with a request from another port of this host."""
    notice: tuple[str, str] | None = None
    """The tone and the words of what the last form did, until they are shown."""


def as_json(value: object, **more: Any) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json", **more)


def status_of(error: Exception) -> int:
    if isinstance(error, StoreUnavailable):
        return 503
    return 404 if isinstance(error, NotFound) else 400


class Pages:
    """Serves every path that is not the API's. A browser signs in with the token, and is then known by a cookie."""

    def __init__(self, api: Api, is_token: Callable[[str], bool]) -> None:
        self._api = api
        self._is_token = is_token
        self._visits: TTLCache[str, Visit] = expiring(_MAX_VISITS, _VISIT_SECONDS)
        self._cookie = f"chatspan-{secrets.token_hex(4)}"  # two gateways on one host share their cookies

    async def handle(self, request: web.Request) -> web.Response:
        page = request.match_info["page"]
        visit = self._visits.get(request.cookies.get(self._cookie, ""))
        if request.method == "POST" and page == "sign-in":
            return await self._sign_in(request)
        if visit is None:
            return await self._render("sign_in", 401, back=request.raw_path if page in PAGES else "/")
        if request.method == "POST":
            return await self._act(request, visit, page)
        notice = visit.notice
        visit.notice = None
        render = partial(self._render, page=page, visit=visit, query=request.query, back=request.raw_path)
        try:
            if page == "export":
                saved = {"Content-Disposition": 'attachment; filename="session.json"'}
                return as_json(await self._api.call("sessions.export", request.query), headers=saved)
            if page not in PAGES:
                raise NotFound("There is no such page.")
            return await render(page or "overview", 200, notice=notice)
        except (ValueError, StoreUnavailable) as error:
            return await render("base", status_of(error), notice=("bad", str(error)))

    async def _sign_in(self, request: web.Request) -> web.Response:
        form = await _form_of(request)
        if not self._is_token(form.get("token", "")):
            return await self._render("sign_in", 401, wrong=True, back=form.get("back", "/"))
        key = secrets.token_urlsafe()
        self._visits[key] = Visit()
        response = _back(form.get("back", ""))
        https = request.headers.get("Origin", "").startswith("https:")
        response.set_cookie(self._cookie, key, httponly=True, samesite="Strict", secure=https)
        return response

    async def _act(self, request: web.Request, visit: Visit, page: str) -> web.Response:
        form = await _form_of(request)
        if not hmac.compare_digest(form.pop("proof", "").encode(errors="replace"), visit.proof.encode()):
            raise web.HTTPForbidden(text="This form is out of date, or is not this page's. Reload the page.")
        back = _back(form.pop("back", ""))
        if page == "sign-out":
            self._visits.pop(request.cookies[self._cookie], None)
            back.del_cookie(self._cookie)
            return back
        try:
            result = await self._api.call(page.removeprefix("do/"), _filled_in(form))
            visit.notice = ("good", result.message if isinstance(result, Done) else "Saved.")
        except (ValueError, StoreUnavailable) as error:
            visit.notice = ("bad", str(error))
        return back

    async def _read(self, name: str, /, **params: Any) -> Any:
        return await self._api.call(name, {key: value for key, value in params.items() if value is not None})

    async def _render(self, template: str, status: int, **values: Any) -> web.Response:
        nonce = secrets.token_urlsafe(12)
        html = await self._templates.get_template(f"{template}.html").render_async(nonce=nonce, **values)
        policy = {"Content-Security-Policy": _POLICY.format(nonce)}
        return web.Response(text=html, status=status, content_type="text/html", headers=policy)

    @cached_property
    def _templates(self) -> "Environment":
        import jinja2

        templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
            autoescape=True,
            enable_async=True,
            auto_reload=False,
            trim_blocks=True,
            lstrip_blocks=True,
            finalize=_as_shown,
        )
        templates.globals.update(read=self._read, NAVIGATION=NAVIGATION, NOTHING_FOUND=NOTHING_FOUND)
        templates.globals["unique_id"] = lambda: f"id-{secrets.token_hex(8)}"
        templates.filters.update(
            ago=times.ago,
            clock=times.clock,
            visible=readable.visible,
            ms=lambda ms: times.duration(ms / 1000),
            json=lambda value: msgspec.json.format(msgspec.json.encode(value)).decode(),
        )
        return templates


def _as_shown(value: object) -> object:
    if type(value) is str:  # a subclass is markup that a template made
        return readable.as_text(value)
    return "" if value is None else value


async def _form_of(request: web.Request) -> dict[str, str]:
    """Browsers say where a request comes from. One from another site, or another port, is refused."""
    if request.headers.get("Sec-Fetch-Site", "same-origin") not in ("same-origin", "none"):
        raise web.HTTPForbidden(text="This form comes from another site.")
    try:
        fields = (await request.post()).items()
    except (ValueError, LookupError):
        raise web.HTTPBadRequest(text="This is no form.") from None
    return {name: value.replace("\r\n", "\n") for name, value in fields if isinstance(value, str)}


def _filled_in(form: Mapping[str, str]) -> dict[str, Any]:
    """An empty field is left out, and one named "x.json" is the parameter x."""
    try:
        return {
            name.removesuffix(".json"): msgspec.json.decode(value) if name.endswith(".json") else value
            for name, value in form.items()
            if value
        }
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"That is not JSON: {error}") from None


def _back(path: str) -> web.Response:
    """Redirect to one of our own pages, whatever the form says."""
    is_ours = path[:1] == "/" and path[1:].partition("?")[0] in PAGES and path.isascii() and path.isprintable()
    return web.Response(status=303, headers={"Location": path if is_ours else "/"})
