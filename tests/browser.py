"""Chromium or Firefox, and a real Jupyter server on loopback."""

import contextlib
import json
import shutil
import sys
import tempfile
import urllib.request
from pathlib import Path
from textwrap import dedent

from tests import support

TOKEN = "test-token"
HOSTILE = "<img src=x onerror=f()>"
_DEBIAN = {"chromium": "chromium-browser", "firefox": "firefox-esr"}
_OPTIONS = {
    "chromium": {
        "args": ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    },
    "firefox": {
        "channel": "moz-firefox",  # an unpatched build, driven through WebDriver BiDi
        "firefox_user_prefs": {  # all that is not for loopback goes to a closed port there
            "network.proxy.type": 1,
            **{f"network.proxy.{scheme}": "127.0.0.1" for scheme in ("http", "ssl")},
            **{f"network.proxy.{scheme}_port": 9 for scheme in ("http", "ssl")},
            "network.proxy.failover_direct": False,
            "network.proxy.allow_bypass": False,
        },
    },
}


@contextlib.contextmanager
def launch(name="chromium"):
    path = shutil.which(name) or shutil.which(_DEBIAN[name])
    support.need(path, f"{name} on the PATH")
    support.need_module("playwright")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=90_000)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        options = _OPTIONS[name] | {"executable_path": path, "downloads_path": folder}
        browser = getattr(playwright, name).launch(**options)
        browser.downloads = Path(folder)
        yield browser
        browser.close()


def download(page, button):
    """The text of the file that a button saves. WebDriver BiDi does not announce each download."""
    folder = page.context.browser.downloads
    before = set(folder.iterdir())

    def saved():
        whole = (x for x in set(folder.iterdir()) - before if x.suffix in ("", ".csv", ".svg"))
        return "".join(file.read_text() for file in whole)

    page.get_by_role("button", name=button).click()
    return support.eventually(saved)


class Server:
    def __init__(self, root, port, token=TOKEN):
        self.root, self.url, self.token = root, f"http://127.0.0.1:{port}", token

    def request(self, route, body=None, token=...):
        """The status and the body."""
        token = self.token if token is ... else token
        data = None if body is None else json.dumps(body).encode()
        headers = {"Authorization": f"token {token}"} if token else {}
        try:
            with urllib.request.urlopen(
                urllib.request.Request(self.url + route, data, headers)
            ) as reply:
                return reply.status, reply.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()
        except OSError:
            return None, b""

    def open(self, page, name, cells=None, app="lab"):
        """Open a notebook, written first if `cells` are given, and wait for its kernel."""
        if cells is not None:
            write_notebook(self.root / name, cells)
        where = f"lab/workspaces/{Path(name).stem}/tree" if app == "lab" else "notebooks"
        page.goto(f"{self.url}/{where}/{name}?token={TOKEN}")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'"
        )

    def shut_down_kernels(self):
        for session in json.loads(self.request("/api/sessions")[1]):
            url, headers = (
                f"{self.url}/api/sessions/{session['id']}",
                {"Authorization": f"token {TOKEN}"},
            )
            urllib.request.urlopen(
                urllib.request.Request(url, None, headers, method="DELETE")
            ).close()


def command(page, name, **arguments):
    page.evaluate(
        "([name, args]) => void jupyterapp.commands.execute(name, args)", [name, arguments]
    )


def execute(page, code):
    """Run code in the open notebook's kernel, as a new cell would, and wait for its end."""
    reply = page.evaluate(
        """async code => {
            const {kernel} = jupyterapp.shell.currentWidget.sessionContext.session;
            return (await kernel.requestExecute({code}).done).content;
        }""",
        dedent(code),
    )
    assert reply["status"] == "ok", reply


def write_notebook(path, cells):
    import nbformat

    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(dedent(cell).strip()) for cell in cells],
        metadata={"kernelspec": {"name": "python3", "display_name": "Python 3"}},
    )
    nbformat.write(notebook, path)


@contextlib.contextmanager
def jupyter(folder, *, app="lab", python=sys.executable, env=None, disabled=(), options=()):
    """It keeps all its state in `folder`, and serves `folder / "root"`."""
    support.need_module("jupyterlab")
    root, port = folder / "root", support.free_port()
    root.mkdir(exist_ok=True)
    places = {
        name: str(folder / name)
        for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    }
    settings = folder / "JUPYTER_CONFIG_DIR/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True, exist_ok=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    (config := folder / "JUPYTER_CONFIG_DIR/labconfig").mkdir(exist_ok=True)
    settings = {"exposeAppInBrowser": True, "disabledExtensions": dict.fromkeys(disabled, True)}
    (config / "page_config.json").write_text(json.dumps(settings))
    options = [
        *options,
        "--expose-app-in-browser",
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        f"--port={port}",
        f"--IdentityProvider.token={TOKEN}",
        f"--ServerApp.root_dir={root}",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    module = {"lab": "jupyterlab", "notebook": "notebook"}[app]
    env = places | {"NBTRAIN_DISPLAY": "auto"} | (env or {})
    with (
        (folder / "server.log").open("w") as log,
        support.process([python, "-m", module, *options], env=env, stdout=log) as child,
    ):
        server = Server(root, port)
        support.eventually(lambda: server.request("/api/status")[0] == 200)
        try:
            yield server
        finally:
            child.terminate()  # unlike a kill, this ends its kernels too
            child.wait(30)
