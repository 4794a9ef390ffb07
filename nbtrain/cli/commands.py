"""The command line. Each command imports what it needs, so that `ls` answers at once."""

import argparse
import collections
import contextlib
import json
import os
import sys
import time
import warnings
from collections.abc import Sequence
from typing import Any

import nbtrain
from nbtrain.api.run import Run
from nbtrain.api.runs import Runs, find, runs
from nbtrain.cli import facts
from nbtrain.tracking.format import orders
from nbtrain.tracking.format.manifest import SWEEP_FILE
from nbtrain.tracking.manage import sweep_folder
from nbtrain.tracking.read import groups
from nbtrain.tracking.storage import locations
from nbtrain.tracking.storage.folder import Folder
from nbtrain.views.render import plain

_EXIT_CODES = """exit codes:
  0  done
  1  a run or a file is out of reach, an order or a self-test failed, or a watched run ended badly
  2  wrong arguments"""
_RUN = "a run's name in --dir (the newest run started under it), or its folder"


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help()
        return 0
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *details, **more: _complain(f"warning: {message}")
        try:
            return int(arguments.command(arguments) or 0)
        except KeyboardInterrupt:
            return 130
        except (OSError, ValueError, KeyError, ImportError) as error:
            _complain(error.args[0] if isinstance(error, KeyError) else str(error))
            return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "nbtrain",
        description="Look at, steer, share and export training runs.",
        epilog=_EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"nbtrain {nbtrain.__version__}")
    parser.set_defaults(command=None)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def add(name: str, command: Any, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument("--dir", help="the folder of runs (default: $NBTRAIN_DIR, else ./runs)")
        sub.set_defaults(command=command)
        return sub

    add("demo", _demo, "train a small model on handwritten digits, on 8 devices")
    add("selftest", _selftest, "check exactness and overhead on this machine's devices")
    ls = add("ls", _ls, "list the runs, oldest first")
    show = add("show", _show, "print a run's state, metrics, texts and recipe, and why it diverged")
    diff = add("diff", _diff, "tell where two runs part, and what differs between them")
    watch = add("watch", _watch, "follow a run until it ends")
    control = add("control", _control, "steer a running fit, and wait until it has obeyed")
    report = add("report", _report, "write one offline HTML file: a dashboard, or a comparison")
    export = add("export", _export, "write every step of the runs as one table")
    ui = add("ui", _ui, "serve the list of runs, their dashboards and controls, on localhost")
    ui.add_argument("--port", type=int, help="default: 6116, or any other if that is taken")
    for name in "A", "B":
        diff.add_argument(name.lower(), metavar=name, help=_RUN)
    ls.add_argument("--filter", metavar="TEXT", default="", help='such as "lr<0.01 finished"')
    ls.add_argument("--sort", metavar="KEY", help="a metric or a setting: the lowest first")
    ls.add_argument("--reverse", action="store_true", help="the highest, or the newest, first")
    report.add_argument("--code", action="store_true", help="include the runs' source")
    for sub in (ls, show, diff):
        sub.add_argument("--json", action="store_true", help="print JSON; NaN and inf become null")
    for sub in (show, watch, control):
        sub.add_argument("run", metavar="RUN", help=_RUN)
    actions = " | ".join(orders.ACTIONS)
    control.add_argument("action", metavar="ORDER", choices=orders.ACTIONS, help=actions)
    control.add_argument("value", metavar="X", nargs="?", type=float, help="for lr-scale")
    for sub, what in ((report, "the .html file"), (export, "a .csv or .parquet file")):
        sub.add_argument(
            "runs",
            metavar="RUN",
            nargs="+",
            help=f"{_RUN}, a glob of names, a sweep or a folder of runs",
        )
        sub.add_argument("-o", "--output", metavar="FILE", required=True, help=what)
    return parser


def _demo(arguments: argparse.Namespace) -> None:
    _use_virtual_devices()
    from nbtrain.cli import demo

    demo.run(arguments.dir)


def _selftest(arguments: argparse.Namespace) -> int:
    from nbtrain.cli import selftest

    return 0 if selftest.run(arguments.dir) else 1


def _ui(arguments: argparse.Namespace) -> None:
    from nbtrain.server.standalone import Server

    root = str(locations.root(arguments.dir).mounted_path())
    if arguments.dir and not os.path.isdir(root):
        raise FileNotFoundError(f"{root} is not a folder on this machine. Check --dir.")
    with Server(root, arguments.port) as server, contextlib.suppress(KeyboardInterrupt):
        port = server.server_address[1]
        plain.write(
            f"The runs in {plain.printable(root)} are at\n  {server.url}\n"
            f"From another machine, first: ssh -L {port}:127.0.0.1:{port} HOST. Ctrl+C ends it."
        )
        server.serve_forever()


def _ls(arguments: argparse.Namespace) -> None:
    every = runs(arguments.dir)
    listed, values = _chosen(every, arguments)
    found = list(map(facts.brief, listed))
    if arguments.json:
        return _print_json(found)
    if not found:
        empty = f"No runs in {locations.root(arguments.dir).location}. Try: nbtrain demo"
        return plain.write("No run meets the filter." if every else empty)
    uses = collections.Counter(key for run in found for key in run["summary"])
    uses.pop(arguments.sort, None)
    shown = [key for key, _ in uses.most_common(4)]
    rows = [
        [run["name"], run["status"], run["created"][:16].replace("T", " "), f"{run['step']:,}"]
        + [plain.number(run["summary"][key]) if key in run["summary"] else "" for key in shown]
        for run in found
    ]
    rows.insert(0, ["run", "status", "started", "step", *shown])
    for row, value in zip(rows, [arguments.sort, *values] if values else [], strict=False):
        row.insert(4, _cell(value))
    if is_tagged := any(run["tags"] for run in found):
        for row, own in zip(rows, [["tags"], *(run["tags"] for run in found)], strict=True):
            row.insert(3, ",".join(own))
    differences = groups.in_brief([run._source.known for run in listed])
    lines = plain.align(rows, 3 + is_tagged).splitlines()
    if any(differences):
        width, own = max(map(len, lines)), map(plain.printable, ["differs in", *differences])
        lines = [f"{line:{width}}  {text}".rstrip() for line, text in zip(lines, own, strict=True)]
    plain.write("\n".join(lines))


def _cell(value: Any) -> str:
    return plain.number(value) if isinstance(value, float) else "" if value is None else str(value)


def _chosen(every: Runs, arguments: argparse.Namespace) -> tuple[list[Run], list[Any]]:
    """The runs that `ls` lists, in their order, and the values by which they are sorted."""
    if not (arguments.filter or arguments.sort):
        return list(every)[:: -1 if arguments.reverse else 1], []
    from nbtrain.server import filters
    from nbtrain.server.entries import Entry

    by_entry = {Entry(run._source, run.name): run for run in every}
    for entry in by_entry:
        entry.refresh()
    met, hint = filters.matching(list(by_entry), arguments.filter)
    filters.check_whole(arguments.filter)
    if hint and every:
        raise ValueError(hint)
    if arguments.sort is None:
        return [by_entry[one] for one in met][:: -1 if arguments.reverse else 1], []
    pairs = filters.sorted_by(list(by_entry), arguments.sort, reverse=arguments.reverse)
    own = [(by_entry[one], value) for one, value in pairs if one in met]
    return [run for run, _ in own], [value for _, value in own]


def _diff(arguments: argparse.Namespace) -> None:
    from nbtrain.api.diff import diff
    from nbtrain.tracking.read.recipes import ABSENT

    found = diff(arguments.a, arguments.b, dir=arguments.dir)
    if not arguments.json:
        return plain.write(repr(found))
    fields = vars(found._found)
    settings = {k: [None if x is ABSENT else x for x in v] for k, v in fields["settings"].items()}
    named = ("names", "sentence", "notes", "first_step", "same", "code")
    _print_json({name: fields[name] for name in named} | {"settings": settings})


def _show(arguments: argparse.Namespace) -> None:
    run = _find(arguments.run, arguments.dir)
    if arguments.json:
        return _print_json(facts.whole(run))
    from nbtrain.tracking.format import records
    from nbtrain.views.model.view_model import ViewModel
    from nbtrain.views.render import tables, text

    view_model = ViewModel([run._source], compare=False)
    view_model.update()
    snapshot = view_model.snapshot(2**23)
    view = snapshot.runs[0]
    plain.write(text.full(snapshot))
    if found := facts.divergence(run):
        said = f"It diverged at step {found['step']:,}: {found['sign']}.", found["cause"]
        lines = [*filter(None, (*said, found["advice"])), *(f"  {x}" for x in found["lines"])]
        plain.write("\n".join(["", *map(plain.printable, lines)]))
    reader = run._source.reader()
    for key in (texts := reader.keys(records.TEXT)):
        if (series := reader.series(records.TEXT, key, keep=False)) is not None:
            plain.write("\n" + text.logged(series.where([-1])))
    tensors = {
        t.key: f"at step {t.pictures[-1].step:,}" for t in view.tensors if t.key not in texts
    }
    for title, values in ({"tensors": tensors} | tables.settings(view)).items():
        if values:
            plain.write(
                "\n" + plain.align([[title, ""], *([f"  {k}", v] for k, v in values.items())], 2)
            )


def _watch(arguments: argparse.Namespace) -> int:
    from nbtrain.views.hosts import terminal

    status = terminal.watch(_find(arguments.run, arguments.dir)._source)
    return int(status in ("failed", "crashed", "diverged"))


def _control(arguments: argparse.Namespace) -> None:
    order = orders.Order.new(arguments.action, arguments.value)
    if (sweep := _sweep(arguments.run, arguments.dir)) is not None:
        if order.action != orders.STOP:
            raise ValueError(f"{arguments.run!r} is a sweep, which takes only stop. Name a member.")
        sweep_folder.request_stop(sweep)
        return plain.write("The sweep is asked to stop.")
    source = _find(arguments.run, arguments.dir)._source
    source.send(order)
    fit = source.known.progress.fit
    while True:
        manifest = source.manifest()
        for receipt in (one for one in manifest.progress.receipts if one["id"] == order.id):
            if receipt["error"]:
                raise ValueError(orders.outcome(receipt))
            return plain.write(orders.outcome(receipt))
        if manifest.status != "running" or manifest.progress.fit != fit:
            ended = f"The fit has ended, at step {manifest.step:,}. The run is {manifest.status}."
            if order.action != orders.STOP:
                raise ValueError(f"{order.action} was not applied. {ended}")
            return plain.write(ended)
        time.sleep(0.05)


def _report(arguments: argparse.Namespace) -> None:
    found = _find_all(arguments.runs, arguments.dir)
    subject = found[0] if len(found) == 1 else found
    plain.write(f"Wrote {subject.report(arguments.output, code=arguments.code)}")


def _export(arguments: argparse.Namespace) -> None:
    from nbtrain.tracking.interop import export

    write = export.writer_for(arguments.output)
    table = _find_all(arguments.runs, arguments.dir).history()
    write(table)
    plain.write(f"Wrote {len(table):,} rows to {arguments.output}")


def _find(name: str, dir: str | None) -> Run:
    return find([name], dir)[0]


def _sweep(name: str, dir: str | None) -> Folder | None:
    if (own := locations.at(name)).read(SWEEP_FILE) is not None:
        return own
    newest = sweep_folder.SweepFolder.newest(locations.root(dir), name)
    return newest.folder if newest and not runs(dir, name=name) else None


def _find_all(names: list[str], dir: str | None) -> Runs:
    found: dict[object, Run] = {}
    for name in names:
        found |= {run.path: run for run in _matches(name, dir, first=f"{name}-2" in names)}
    return Runs(found.values())


def _matches(name: str, dir: str | None, *, first: bool) -> Sequence[Run]:
    """The runs that an argument means. Of namesakes that is the newest, or else the `first`."""
    named = runs(dir, name=name)
    if exact := [run for run in named if first and run.name == name]:
        return exact
    if len(named) and set(name) & set("*?["):
        return named
    if len(named) > 1:
        _complain(
            f"{len(named)} runs were started as {name!r}, and this takes the newest, "
            f"{named[name].name!r}. For all, write '{name}*'."
        )
    if not len(named) and (folder := _sweep(name, dir)) is not None:
        return runs(folder.location)
    inside = runs(name) if name and not len(named) else ()
    return inside or [_find(name, dir)]


def _print_json(value: Any) -> None:
    strict = json.loads(json.dumps(value), parse_constant=lambda name: None)
    plain.write(json.dumps(strict, indent=2))


def _use_virtual_devices() -> None:
    """Ask for eight CPU devices, unless the user has chosen. Accelerators are unaffected."""
    if "host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")


def _complain(message: str) -> None:
    print("nbtrain: " + "\n".join(map(plain.printable, message.splitlines())), file=sys.stderr)
