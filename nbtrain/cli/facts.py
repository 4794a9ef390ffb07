"""What the command line knows of a run, as JSON takes it."""

import time
from typing import Any

from nbtrain.api.run import Run
from nbtrain.tracking.manage import tags
from nbtrain.tracking.read import ways


def brief(run: Run) -> dict[str, Any]:
    """What `ls` gives. It reads no record."""
    manifest = run._source.manifest()
    created = time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(manifest.created))
    named = ("name", "id", "status", "step", "config", "recipe", "summary")
    kept = {name: getattr(manifest, name) for name in named}
    marks = tags.read(run._source.folder)._asdict()
    return kept | {"path": str(run.path), "created": created} | marks


def whole(run: Run) -> dict[str, Any]:
    """What `show` gives."""
    from nbtrain.tracking.format import records

    reader, texts = run._source.reader(), {}
    for key in reader.keys(records.TEXT):
        if (series := reader.series(records.TEXT, key, keep=False)) is not None:
            texts[key] = {"step": int(series.steps[-1]), "text": series.values[-1]}
    return brief(run) | {
        "provenance": run.provenance,
        "error": run._source.known.progress.error or None,
        "divergence": divergence(run),
        "changes": [change._asdict() for change in run._source.changes()],
        "texts": texts,
    }


def divergence(run: Run) -> dict[str, Any] | None:
    """How a fit has diverged, what a replay has found behind that, and the lines to go on with."""
    from nbtrain.tracking.format import records
    from nbtrain.tracking.format.explanations import Summary

    manifest = run._source.manifest()
    if manifest.status != "diverged":
        return None
    if manifest.source != "trainer":
        return _broken_loss(run) | {"cause": None, "advice": "", "lines": []}
    step, sign = manifest.step, manifest.progress.divergence or "the loss is not finite"
    stored = map(Summary.loads, run._source.reader().notes(records.EXPLANATION).values())
    found = [one for one in stored if one and one.lines and one.step in (step - 1, step)]
    manifest.progress.variable = ""  # whoever reads this is in another process
    way = ways.going_on(manifest)
    facts = {"step": step, "sign": sign, "cause": None, "advice": way.advice, "lines": way.lines}
    for one in (ways.as_of_now(one, manifest) for one in found[-1:]):
        facts |= {"cause": one.sentence, "advice": one.advice, "lines": one.lines}
    return facts


def _broken_loss(run: Run) -> dict[str, Any]:
    """The step from which a loss has stayed not finite, and its value there."""
    import numpy as np

    from nbtrain.tracking.format import records

    key = run._source.known.broken_losses()[0]
    values = run._source.reader().series(records.SCALAR, key)
    assert values is not None
    numbers = records.as_floats(values.values)
    first = min(len(numbers) - 1, 1 + np.flatnonzero(np.isfinite(numbers)).max(initial=-1))
    return {"step": int(values.steps[first]), "sign": f"{key} is {numbers[first]}"}
