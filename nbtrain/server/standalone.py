"""`nbtrain ui`: the same routes and the same front end, without Jupyter."""

import base64
import contextlib
import hashlib
import re
import secrets
import socketserver
import sys
import urllib.parse
from html import escape
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

from nbtrain.server import routes
from nbtrain.server.index import RunIndex
from nbtrain.server.routes import Reply

PORT = 6116
_MAX_BODY = 2**21
# Any port, as a tunnel may change it. Another name would be a page that has rebound its own.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)


class Server(socketserver.ThreadingTCPServer):
    """The server of `nbtrain ui`. Without a `port` it takes the usual one, or else any free one."""

    daemon_threads = True
    allow_reuse_address = sys.platform != "win32"  # there, it would share a port that is in use

    def __init__(self, root: str, port: int | None) -> None:
        self.index, self.token = RunIndex(root), secrets.token_hex(24)
        script = (Path(__file__).parent / "ui.js").read_text(encoding="utf-8")
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        self.policy = (
            f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
            "img-src data:; connect-src 'self'; form-action 'none'; base-uri 'none'"
        )
        self.page = (
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f'<link rel="icon" href="data:,"><title>{escape(Path(root).name)} · nbtrain</title>'
            f'</head><body><script type="module">{script}</script></body></html>\n'
        ).encode(errors="replace")
        try:
            super().__init__(("127.0.0.1", PORT if port is None else port), _Handler)
        except (OSError, OverflowError) as error:
            if port is not None:
                raise OSError(f"Cannot listen on port {port}: {error}. Pick another.") from None
            super().__init__(("127.0.0.1", 0), _Handler)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_address[1]}/?token={self.token}"


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 60

    def do_GET(self) -> None:
        reply = self._reply()
        with contextlib.suppress(ConnectionError):  # the page was closed
            self.send_response(reply.status)
            for name, value in {
                "Content-Type": reply.content_type,
                "Content-Length": str(len(reply.body)),
                "Cache-Control": "no-store",
                "Content-Security-Policy": self.server.policy,
                "Referrer-Policy": "same-origin",
                "X-Content-Type-Options": "nosniff",
                "X-Nbtrain-Version": reply.version,
            }.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.body)

    do_POST = do_GET

    def log_message(self, format: str, *arguments: Any) -> None:
        """Log nothing, since a request's line holds the token."""

    def _reply(self) -> Reply:
        path, _, query = self.path.partition("?")
        parameters, host = urllib.parse.parse_qs(query), self.headers.get("Host", "")
        origin = self.headers.get("Origin", f"http://{host}")
        if not _LOOPBACK.fullmatch(host) or origin != f"http://{host}":
            return Reply.refusal(403, "Only nbtrain's own page on localhost may ask.")
        header = self.headers.get("Authorization", "").removeprefix("token ")
        token = header or parameters.get("token", [""])[0]
        if not secrets.compare_digest(token.encode(), self.server.token.encode()):
            return Reply.refusal(403, "Open the address that nbtrain ui printed, with its token.")
        if path == "/" and self.command == "GET":
            return Reply(200, self.server.page, "text/html; charset=utf-8")
        length = self.headers.get("Content-Length", "0")
        if not re.fullmatch("[0-9]{1,9}", length) or int(length) > _MAX_BODY:
            return Reply.refusal(413, f"A request has at most {_MAX_BODY:,} bytes.")
        body = self.rfile.read(int(length)) if self.command == "POST" else None
        return routes.answer(self.server.index, path.removeprefix("/nbtrain/"), parameters, body)
