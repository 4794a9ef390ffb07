"""The routes in a Jupyter server, which says who may read and who may write."""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jupyter_core.paths import jupyter_path
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.utils import url_path_join
from tornado import web

from nbtrain.views.hosts.environment import HAS_WIDGETS

if TYPE_CHECKING:
    from nbtrain.server.index import RunIndex


def _load_jupyter_server_extension(server: Any) -> None:
    application, contents = server.web_app, server.contents_manager

    @functools.cache
    def index() -> RunIndex:
        from nbtrain.server.index import RunIndex  # on first use, so the server starts no slower

        root = getattr(contents, "root_dir", "") or server.root_dir
        return RunIndex(root, hidden=contents.allow_hidden)

    os.environ[HAS_WIDGETS] = str(int(_serves_widgets()))  # for the kernels
    base = url_path_join(application.settings["base_url"], "nbtrain")
    routes = {"/(list|snapshot|advice|marks)": _Reading, r"/(\w+)": _Changing}
    application.add_handlers(".*$", [(base + k, v, {"index": index}) for k, v in routes.items()])


def _serves_widgets() -> bool:
    try:
        from jupyterlab_server.config import get_page_config
    except ImportError:
        return False
    config = get_page_config(jupyter_path("labextensions"))
    installed = {one["name"] for one in config.get("federated_extensions", ())}
    disabled = {name.partition(":")[0] for name in config.get("disabledExtensions", ())}
    return installed - disabled >= {"anywidget", "@jupyter-widgets/jupyterlab-manager"}


class _Handler(APIHandler):
    auth_resource = "contents"  # whoever may read or write the files may do so through these

    def initialize(self, index: Callable[[], RunIndex]) -> None:
        self._index = index

    async def _answer(self, route: str) -> None:
        parameters = {k: self.get_query_arguments(k, False) for k in self.request.query_arguments}
        body = self.request.body if self.request.method == "POST" else None

        def work() -> Any:
            from nbtrain.server import routes

            return routes.answer(self._index(), route, parameters, body)

        reply = await asyncio.to_thread(work)
        self.set_status(reply.status)
        self.set_header("Cache-Control", "no-store")
        self.set_header("X-Nbtrain-Version", reply.version)
        await self.finish(reply.body or None, set_content_type=reply.content_type)


class _Reading(_Handler):
    @web.authenticated
    @authorized(action="read")
    async def get(self, route: str) -> None:
        await self._answer(route)

    @web.authenticated
    @authorized(action="read")
    async def post(self, route: str) -> None:
        """Answer as `get` does, for the paths of more runs than fit into an address."""
        await self._answer(route)


class _Changing(_Handler):
    @web.authenticated
    @authorized
    async def post(self, route: str) -> None:
        await self._answer(route)
