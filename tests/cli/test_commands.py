import csv
import json
import math
import re
import sys
from pathlib import Path

import pandas as pd
import pytest

import nbtrain
from nbtrain.cli import main
from tests.support import output_of, process, read_until

NBTRAIN = [sys.executable, "-m", "nbtrain"]


@pytest.fixture
def two_runs():
    for name in ("a", "=cmd\x1b[2J"):
        with nbtrain.track(name, config={"lr": 0.1}) as run:
            run.log({"loss": 0.1 + 0.2, "=1+1": -1, "x;@y": math.nan, "id": 2**62 + 1})
            run.log({"loss": 0.25})


def test_ls_and_show(two_runs, capsys):
    assert main(["ls"]) == main(["show", "a"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"a +finished +\S+ \S+ +2 +0.2500", output)
    assert re.search(r"lr +0.1", output) and "\x1b" not in output
    main(["ls", "--json", "--dir", "runs"])
    listed = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert [(run["status"], run["summary"]["x;@y"]) for run in listed] == [("finished", None)] * 2
    main(["show", "runs/a", "--json"])
    assert json.loads(capsys.readouterr().out)["config"] == {"lr": 0.1}


def test_export_keeps_values_and_makes_no_formula(two_runs):
    assert main(["export", "*", "-o", "all.csv"]) == main(["export", "a", "-o", "a.parquet"]) == 0
    with open("all.csv", newline="") as file:
        head, first, _, other, _ = csv.reader(file)
    assert head == ["run", "step", "loss", "'=1+1", "x;'@y", "id"]
    assert first == ["a", "1", repr(0.1 + 0.2), "-1.0", "", str(2**62 + 1)]
    assert other[0].startswith("'=cmd")
    assert pd.read_parquet("a.parquet")["id"][0] == 2**62 + 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("show missing", "No run is named 'missing'"),
        ("show some/path", "There is no run in"),
        ("export a -o a.xlsx", ".csv or .parquet"),
        ("report a -o runs", "runs"),
        ("ls --dir nonsense://x", "nonsense"),
    ],
)
def test_mistakes_get_one_line(two_runs, capsys, words, message):
    assert main(words.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_watch_follows_a_run_to_its_end():
    run = nbtrain.track("a")
    run.log({"loss": 2.0})
    run.history()
    with process([*NBTRAIN, "watch", "a"]) as child:
        assert "loss 2" in read_until(child, "a: running")
        run.log({"loss": 0.125})
        run.finish()
        output = child.communicate(timeout=60)[0]
    assert (child.returncode, "finished" in output, "0.1250" in output) == (0, True, True)


@pytest.mark.slow
def test_the_demo_learns_on_eight_devices_and_pipes_plainly(monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    output = output_of(process([*NBTRAIN, "demo"], env={"NBTRAIN_DISPLAY": "auto"}))
    run = nbtrain.runs()["digits"]
    assert run.summary["eval/accuracy"] > 0.95
    assert run.replicas("loss").shape[1] == 8
    assert "cpu:7" in output and "nbtrain report" in output
    assert all(line.isprintable() for line in output.split("\n"))
    assert output.count("digits: ") < 20


@pytest.mark.slow
def test_selftest_passes_and_can_fail(capsys, monkeypatch):
    from nbtrain.cli import selftest
    from nbtrain.engine.data.position import TrainingFeeds, open_feed

    monkeypatch.setattr(selftest, "_TIMED_STEPS", 5)
    monkeypatch.setattr(TrainingFeeds, "find", lambda self, data: open_feed(data, self._live))
    assert main(["selftest"]) == 1
    verdicts = re.findall(r"^(ok|FAILED) ", capsys.readouterr().out, re.MULTILINE)
    assert verdicts == ["ok", "ok", "ok", "FAILED", "ok"]


def test_report_says_what_it_took_and_writes_html_as_html(capsys):
    for _ in range(3):
        with nbtrain.track("sweep") as run:
            run.log({"loss": 1})
    assert main(["report", "sweep", "-o", "one.html"]) == 0
    assert "3 runs were started as 'sweep'" in capsys.readouterr().err
    assert main(["report", "runs", "-o", "all.html"]) == 0
    assert (
        "sweep-2" in Path("all.html").read_text() and "sweep-2" not in Path("one.html").read_text()
    )
    assert main(["report", "runs", "-o", "out.pdf"]) == 1 and not Path("out.pdf").exists()
