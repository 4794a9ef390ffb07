"""The filters of `nbtrain.runs`."""

import fnmatch
from collections.abc import Callable, Mapping
from typing import Any

from nbtrain._checks import one_of
from nbtrain.tracking.format.config import flatten, plain_config
from nbtrain.tracking.format.manifest import STATUSES
from nbtrain.tracking.manage import tags
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.read import groups


def test(name: str | None, tag: Any, status: Any, config: Any) -> Callable[[RunSource], bool]:
    """Checks the arguments, and returns whether a run meets them all."""
    wanted_tags = set(() if tag is None else tags.checked_tags(tag))
    statuses = [status] if isinstance(status, str) else None if status is None else list(status)
    for one in statuses or ():
        one_of("status", one, STATUSES)
    if not isinstance(config, Mapping | None):
        raise TypeError(f'config must be a dict, such as {{"lr": 0.1}}, not {config!r:.60}.')
    settings = flatten(config or {})

    def is_wanted(source: RunSource) -> bool:
        names = source.known.name, source.known.base_name
        if name is not None and not any(x == name or fnmatch.fnmatchcase(x, name) for x in names):
            return False
        if wanted_tags and not wanted_tags <= set(tags.read(source.folder).tags):
            return False
        if statuses is None and not settings:
            return True
        manifest = source.manifest(recount=False)
        own = groups.settings([manifest], settings)[0]
        meets = (key in own and _meets(own[key], wanted) for key, wanted in settings.items())
        return (statuses is None or manifest.status in statuses) and all(meets)

    return is_wanted


def _meets(stored: Any, wanted: Any) -> bool:
    """Whether a setting is as wanted. A function is a test, unless it is the setting itself."""
    if stored == plain_config({"setting": wanted})["setting"]:
        return True
    if not callable(wanted) or isinstance(wanted, type):
        return False
    try:
        return bool(wanted(stored))
    except TypeError:  # such as None < 0.01
        return False
