import json
import urllib.parse

import pytest

import nbtrain
from tests.browser import jupyter


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with jupyter(folder) as server:
        for place in (server.root / "project/runs", folder / "private"):
            with nbtrain.track("job", dir=place, display="none") as run:
                run.log({f"{place.name}-metric": 1.0})
        (server.root / "link").symlink_to(folder / "private")
        (server.root / "half").mkdir()
        (server.root / "half/run.json").write_bytes(
            (run.path / "run.json").read_bytes().replace(b"private", b"x")
        )
        (server.root / "half/data").symlink_to(run.path / "data")
        yield server


def snapshot(server, path, **options):
    return server.request(f"/nbtrain/snapshot?{urllib.parse.urlencode({'run': path})}", **options)


@pytest.mark.slow
def test_runs_under_the_root_are_listed_and_shown(server):
    listed = json.loads(server.request("/nbtrain/list")[1])["runs"]
    assert {entry["path"] for entry in listed} == {"project/runs/job", "half"}
    status, body = snapshot(server, "project/runs/job")
    assert status == 200 and b"runs-metric" in body
    assert snapshot(server, "project")[0] == 404
    assert server.request("/nbtrain/snapshot?run=project/runs/job&query=[1]")[0] == 400


@pytest.mark.parametrize("token", [None, "wrong"])
def test_no_route_answers_without_the_token(server, token):
    assert server.request("/nbtrain/list", token=token)[0] == 403
    assert snapshot(server, "project/runs/job", token=token)[0] == 403
    assert server.request("/nbtrain/tag", {"path": "project/runs/job", "id": ""}, token)[0] == 403
    assert server.request("/nbtrain/order", {"path": "project/runs/job", "id": ""}, token)[0] == 403


def test_nothing_outside_the_root_is_read_or_written(server):
    outside = server.root.parent / "private/job"
    for path in ("../private/job", "link/job", str(outside), "project/../../private/job"):
        assert snapshot(server, path)[0] == 403
        assert (
            server.request("/nbtrain/order", {"path": path, "id": "", "action": "stop"})[0] == 403
        )
        assert (
            server.request("/nbtrain/order", {"path": path, "id": "", "action": "save"})[0] == 403
        )
    status, body = snapshot(server, "half")
    assert status == 200 and b"private-metric" not in body


def test_stop_is_for_a_running_fit(server):
    run = nbtrain.Run(server.root / "project/runs/job")
    body = {"path": str(run.path), "id": run._source.known.id}
    status, reply = server.request("/nbtrain/order", body | {"action": "stop"})
    assert status == 400 and b"is not running" in reply
    for order in {"action": "save"}, {"action": "../x"}, {"action": "lr-scale", "value": "1/../"}:
        assert server.request("/nbtrain/order", body | order)[0] == 400
    assert not [*run.path.glob("stop"), *run.path.glob("order*")]
