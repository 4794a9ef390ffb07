"""Groups of runs as pandas tables and as figures. A run that has diverged is never averaged in."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.tracking.format.manifest import Manifest
from nbtrain.tracking.read import groups
from nbtrain.tracking.read.queries import column_name

_OWN_COLUMNS = ("step", "runs", "diverged", "recipes")


def members(manifests: Sequence[Manifest], keys: list[str]) -> dict[tuple[Any, ...], list[int]]:
    """The runs' positions by their groups' settings, in the order of their first runs."""
    found: dict[tuple[Any, ...], list[int]] = {}
    for position, own in enumerate(groups.settings(manifests, keys)):
        values = map(own.get, keys)
        settings = tuple(
            json.dumps(x) if isinstance(x, list | dict) or x != x else x for x in values
        )
        found.setdefault(settings, []).append(position)
    return found


def table(
    manifests: Sequence[Manifest], results: list[tuple[Any, dict[str, Any]]], keys: list[str]
) -> pd.DataFrame:
    frame = pd.DataFrame([values for _, values in results], range(len(results)), dtype=float)
    frame = frame.rename(columns=lambda key: column_name(key, _OWN_COLUMNS))
    frame.insert(0, "step", np.array([step for step, _ in results], float))
    rows, found = [], members(manifests, keys)
    kinds = [groups.kinds(manifests[i] for i in positions) for positions in found.values()]
    for positions, count in zip(found.values(), kinds, strict=True):
        others = [i for i in positions if not groups.has_diverged(manifests[i])]
        sound = frame.loc[others].dropna(subset="step")  # without the metric, no step is the best
        diverged = len(positions) - len(others)
        row = {"runs": len(sound) + diverged, "diverged": diverged}
        row |= {"recipes": count} if max(kinds) > 1 else {}
        for name, column in sound.items():
            row |= {name: column.mean()} | ({} if name == "step" else {f"{name} std": column.std()})
        rows.append(row)
    index = pd.Index(
        [settings or ("all",) for settings in found]
        if len(keys) > 1
        else [(*x, "all")[0] for x in found]
    )
    return pd.DataFrame(rows, index.set_names(keys or ["group"]) if rows else None)


def plot(
    key: str, manifests: Sequence[Manifest], curves: list[pd.Series], keys: list[str] | None
) -> Any:
    """A line for each run, or for each group its mean, within a band of one standard deviation."""
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError('plot needs matplotlib. Run: pip install "nbtrain[plot]"') from None
    axes = pyplot.subplots(figsize=(6, 3.6), layout="constrained")[1]
    alone: dict[Any, list[int]] = {i: [i] for i in range(len(curves))}
    lines, labels, diverged = list[Any](), list[str](), []
    for settings, positions in (alone if keys is None else members(manifests, keys)).items():
        if not (positions := [i for i in positions if len(curves[i])]):
            continue
        broken = [i for i in positions if groups.has_diverged(manifests[i]) and len(curves) > 1]
        sound = [curves[i] for i in positions if i not in broken]
        frame = pd.concat(sound, axis=1).sort_index() if sound else pd.DataFrame()
        mean, spread = frame.mean(axis=1).astype(float), frame.std(axis=1).astype(float)
        (line,) = axes.plot(mean.index, mean, marker="." if len(mean) <= 40 else None)
        if len(sound) > 1:
            ends = mean - spread, mean + spread
            axes.fill_between(mean.index, *ends, color=line.get_color(), alpha=0.2, linewidth=0)
        diverged += [(curves[i], line.get_color()) for i in broken]
        label = manifests[positions[0]].name + " (diverged)" * len(broken)
        if keys is not None:
            label = ", ".join(f"{k}={x}" for k, x in zip(keys, settings, strict=True)) or "all"
            count = f"{len(positions)} run{'s' * (len(positions) > 1)}"
            if (kinds := groups.kinds(manifests[i] for i in positions)) > 1:
                count += f" of {kinds} recipes"
            label += f" ({count}{f', {len(broken)} diverged' * bool(broken)})"
        lines, labels = [*lines, line], [*labels, _literal(label)]
    spans = {i: _span(line.get_ydata()) for i, line in enumerate(lines)}
    if spans := {i: span for i, span in spans.items() if span}:
        axes.set_ylim(axes.get_ylim())  # the diverged ones must not flatten the rest
        if beyond := groups.runaways(spans):
            kept = [span for i, span in spans.items() if i not in beyond]
            low, high = min(kept)[0], max(span[1] for span in kept)
            margin = (high - low) / 10 or 1
            axes.set_ylim(low - margin, high + margin)
            labels = [x + " (beyond the axis)" * (i in beyond) for i, x in enumerate(labels)]
    for curve, colour in diverged:
        axes.plot(curve.index, curve, ":", color=colour, linewidth=1)
    axes.set(xlabel="step", ylabel=_literal(key))
    axes.spines[["top", "right"]].set_visible(False)
    if len(curves) > 1:
        axes.legend(lines, labels, frameon=False, fontsize="small", ncols=-(-len(lines) // 12))
    return axes


def _span(values: Any) -> tuple[float, float] | None:
    finite = np.asarray(values, float)[np.isfinite(values)]
    return (finite.min(), finite.max()) if len(finite) else None


def _literal(text: str) -> str:
    return text.replace("$", r"\$")
