"""The server half of the JupyterLab extension."""

from __future__ import annotations

from typing import Any


def _load_jupyter_server_extension(server: Any) -> None:
    from nbtrain.jupyter import handlers

    handlers.install(server.web_app, server.root_dir)
