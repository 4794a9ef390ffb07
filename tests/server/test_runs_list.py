"""The list of runs among a thousand, and its routes, in the extension and in `nbtrain ui`."""

import contextlib
import http.client
import json
import re
import shutil
import sys
import urllib.parse

import pytest

import nbtrain
from nbtrain.server.index import RunIndex
from tests import support
from tests.browser import HOSTILE, TOKEN, Server, command, jupyter


@contextlib.contextmanager
def standalone(folder):
    (root := folder / "root").mkdir()
    with support.process([sys.executable, "-m", "nbtrain", "ui", "--dir", root, "--port", 0]) as ui:
        address = urllib.parse.urlsplit(support.read_until(ui, "token=").strip())
        assert address.hostname == "127.0.0.1"
        yield Server(root, address.port, address.query.removeprefix("token="))


@pytest.fixture(scope="module", params=["extension", "ui"])
def server(request, tmp_path_factory):
    host = jupyter if request.param == "extension" else standalone
    with host(tmp_path_factory.mktemp(request.param)) as server:
        yield server


@pytest.fixture
def expect(browser):
    return support.need_module("playwright.sync_api").expect


def logged(name, dir, **config):
    with nbtrain.track(name, dir=dir, config=config, display="none") as run:
        run.log({"loss": 0.5})
    return run


def populate(root, count=1000):
    model = logged("model", "elsewhere").path
    manifest = json.loads((model / "run.json").read_text())
    for i in range(count):
        name, config = f"job{i:03d}", {"width": 2 ** (i % 10), "opt": {"lr": (i // 10 + 1) / 1e3}}
        own = {"name": name, "base_name": name, "id": f"{i:016x}", "created": 1.7e9 + i}
        copy = shutil.copytree(model, root / "runs" / name)
        (copy / "run.json").write_text(json.dumps(manifest | own | {"config": config | {"bs": 8}}))


def open_list(page, server):
    page.goto(f"{server.url}/{'lab' * (server.token == TOKEN)}?token={server.token}")
    if server.token == TOKEN:
        page.wait_for_function("window.jupyterapp?.commands.hasCommand('nbtrain:show-runs')")
        page.evaluate("jupyterapp.restored")
        command(page, "nbtrain:show-runs")
    return page.locator("#nbtrain-runs")


@pytest.mark.first_case
def test_tag_filter_compare_and_delete_among_a_thousand(page, server, expect):
    populate(server.root)
    live = nbtrain.track("live", dir=server.root / "runs", display="none")
    for project in "projA", "projB":
        logged("run", server.root / project / "runs")
    panel = open_list(page, server)
    count, names, dialog = (
        panel.get_by_role("status"),
        panel.locator("li b"),
        panel.locator("dialog"),
    )

    def search(text, expected):
        box = panel.get_by_label("Filter runs")  # JupyterLab's launcher may take the focus late
        support.eventually(lambda: box.fill(text) or box.input_value() == text)
        expect(names).to_have_text(expected)

    def press(label, scope=panel):
        scope.get_by_role("button", name=label, exact=True).first.click()

    expect(count).to_have_text("1,003 runs")
    assert names.all_inner_texts()[:4] == ["live", "projB/runs/run", "projA/runs/run", "job999"]
    expect(panel.locator("li", has_text="job999")).to_contain_text(
        re.compile("Nov 1[45], 2023.*finished.*width=512 opt.lr=0.1")
    )
    search("width=256 lr < 0.005", ["job038", "job028", "job018", "job008"])
    expect(panel.locator("li").first).not_to_contain_text("width")
    panel.get_by_label("Select job038").click()
    panel.get_by_label("Select job018").click(modifiers=["Shift"])
    expect(count).to_have_text("4 of 1,003 runs, 3 selected")
    press("Tag")
    dialog.get_by_role("textbox").fill(f"best, {HOSTILE}")
    press("Save", dialog)
    expect(panel.locator("mark")).to_have_text(["best", HOSTILE] * 3)
    assert len(nbtrain.runs(server.root / "runs", tag="best")) == 3

    search("running", ["live"])
    expect(count).to_have_text("1 of 1,003 runs, 3 selected, 3 of them hidden by the filter")
    press("Clear")
    panel.get_by_label("Select all").click()
    press("Delete")
    press("Delete", dialog)
    expect(dialog.get_by_role("alert")).to_contain_text("being written")
    press("Close", dialog)
    press("Clear")
    live.finish()

    search("width=256", [f"job{i:03d}" for i in range(998, 0, -10)])
    panel.get_by_label("Select all").click()
    press("Compare")
    expect(page.locator(".dashboard .runs tbody tr")).to_have_count(100)
    press("Clear")

    search("tag:best -job018", ["job038", "job028"])
    panel.get_by_label("Select job038").click()
    press("Edit")
    dialog.get_by_label("Name").fill("winner")
    dialog.get_by_label("Notes").fill(HOSTILE)
    press("Save", dialog)
    expect(names).to_have_text(["winner", "job028"])
    names.first.click()
    expect(page.locator(".dashboard .notes:visible")).to_have_text(HOSTILE)

    (server.root / "runs/job028/mine.txt").write_text("mine")
    panel.get_by_label("Select all").click()
    press("Delete")
    expect(dialog).to_contain_text("Delete 2 runs?")
    page.keyboard.press("Enter")  # on Cancel
    expect(dialog).to_be_hidden()
    assert len(nbtrain.runs(server.root / "runs", tag="best")) == 3
    press("Delete")
    press("Delete", dialog)
    expect(dialog.get_by_role("alert")).to_have_text("runs/job028 stays, with mine.txt.")
    expect(count).to_have_text("0 of 1,001 runs")
    assert [run.name for run in nbtrain.runs(server.root / "runs", tag="best")] == ["job018"]


EDIT = {"before": {"name": "job", "notes": ""}, "after": {"name": "x", "notes": "x"}}
CHANGES = {"tag": {"add": ["x"]}, "edit": EDIT, "delete": {}}


@pytest.mark.first_case
def test_what_is_refused(server):
    runs = {
        "../private/job": logged("job", server.root.parent / "private"),
        ".hidden/job": logged("job", server.root / ".hidden"),
    }
    (server.root / "link").symlink_to(server.root.parent / "private")
    runs |= dict.fromkeys(["link/job", str(runs["../private/job"].path)], runs["../private/job"])
    inside = logged("job", server.root / "inside")
    before = [support.files(run.path) for run in (inside, *runs.values())]
    for route, more in CHANGES.items():
        for path, run in runs.items():
            body = {"path": path, "id": run._source.known.id} | more
            assert server.request(f"/nbtrain/{route}", body)[0] == 403
            assert server.request("/nbtrain/snapshot", {"run": [path]})[0] == 403
        body = {"path": "inside/job", "id": inside._source.known.id} | more
        assert server.request(f"/nbtrain/{route}", body | {"id": "other"})[0] == 404
        assert server.request(f"/nbtrain/{route}", body | {"path": 3})[0] == 400
        assert server.request(f"/nbtrain/{route}?{urllib.parse.urlencode(body)}")[0] == 405
        for token in "", "wrong":
            assert server.request(f"/nbtrain/{route}", body, token)[0] == 403
    assert server.request("/nbtrain/list", token="")[0] == 403
    listed = support.eventually(
        lambda: b"inside" in (x := server.request("/nbtrain/list")[1]) and x
    )
    assert b"hidden" not in listed and b"link" not in listed
    assert [support.files(run.path) for run in (inside, *runs.values())] == before


def ask(server, route, headers, body=None):
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as link:
        link.request("GET" if body is None else "POST", route, body, headers)
        reply = link.getresponse()
        return reply.status, reply.getheader("Set-Cookie", "").partition(";")[0]


def test_another_origin_or_host_is_refused(server):
    """Jupyter trusts whoever has the token. There, another page could use the cookie."""
    own = {"Authorization": f"token {server.token}"}
    if server.token == TOKEN:
        cookie = ask(server, f"/api/status?token={TOKEN}", {})[1]
        own = {"Cookie": f"{cookie}; _xsrf=a", "X-XSRFToken": "a"}
    else:
        assert [ask(server, "/", one)[0] for one in ({}, own)] == [403, 200]
        assert ask(server, "/", own | {"Host": "localhost:9999"})[0] == 200  # a tunnel
        assert ask(server, "/nbtrain/tag", own | {"Content-Length": "99999999"}, b"")[0] == 413
    assert ask(server, "/nbtrain/list", own | {"Origin": server.url})[0] == 200
    for foreign in {"Origin": "http://other.test"}, {"Origin": "null"}, {"Host": "other.test"}:
        assert ask(server, "/nbtrain/list", own | foreign)[0] in (403, 404)
        assert ask(server, "/nbtrain/delete", own | foreign, b"{}")[0] in (403, 404)


@pytest.mark.slow
def test_the_extension_follows_the_contents_manager(tmp_path):
    logged("job", tmp_path / "contents/.hidden")
    options = [f"--FileContentsManager.root_dir={tmp_path}/contents"]
    with jupyter(tmp_path, options=[*options, "--ContentsManager.allow_hidden=True"]) as server:
        logged("outside", server.root)
        assert [x["path"] for x in json.loads(server.request("/nbtrain/list")[1])["runs"]] == [
            ".hidden/job"
        ]
        assert server.request("/nbtrain/snapshot?run=.hidden/job")[0] == 200


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "ab"),
        ("lr=1e-3", "a"),
        ("lr>=0.001 lr<=0.1", "ab"),
        ("lr!=0.1", "a"),
        ("lr<", "ab"),
        ("act=GELU", "b"),
        ('act="soft plus"', "a"),
        ("bias=true", "a"),
        ("bias=1", ""),
        ("bias=None", "b"),
        ("shape=[1, 2]", "a"),
        ("seed=9007199254740993", "b"),
        ("loss<1 step=1", "ab"),
        ("act<3", ""),
        ("#old", "a"),
        ("-tag:old", "b"),
        ("finished notes:plateau", "b"),
        ("plateau", ""),
        ("failed", ""),
    ],
)
def test_the_filter(text, expected):
    logged("a", "r", lr=0.001, act="soft plus", bias=True, shape=[1, 2], seed=2**53).tags = ["Old"]
    logged("b", "r", lr=0.1, act="gelu", bias=None, seed=2**53 + 1).notes = "A plateau."
    assert sorted(row["name"] for row in RunIndex("r").listing(text, "")["runs"]) == list(expected)


def test_the_list_says_what_it_lacks():
    logged("a", "r/1/2/3/4/5/6", width=1)
    logged("b", "r", width=1)
    assert "left out 1/2/3/4/5/6/a" in RunIndex("r").listing("", "")["note"]
    assert "'width'" in RunIndex("r").listing("widht=1", "")["note"]
