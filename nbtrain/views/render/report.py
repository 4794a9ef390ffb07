"""The dashboard as one HTML file that needs no network, kernel or server."""

from html import escape
from pathlib import Path, PurePath
from typing import Any

from nbtrain._checks import one_of
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.storage import locations
from nbtrain.views.model.view_model import ViewModel
from nbtrain.views.render import page

MAX_BYTES = 8_000_000
_BUCKETS = 2**17
_OTHER_FORMATS = (".pdf", ".png", ".jpg", ".jpeg", ".svg", ".csv", ".json", ".docx", ".xlsx")

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; font: 14px/1.45 system-ui, sans-serif }
body { max-width: 1200px; margin: 24px auto; padding: 0 20px; background: Canvas }
table { border-collapse: collapse; margin: 14px 0; font-variant-numeric: tabular-nums }
th, td { padding: 2px 10px; text-align: right; border-bottom: 1px solid #8884 }
img { max-width: 100%; height: auto }
img[src^="data:image/png"] { image-rendering: pixelated }
th, td:first-child { overflow-wrap: anywhere; min-width: 5em }
@page { margin: 14mm }
@media print {
  :root { color-scheme: light; print-color-adjust: exact }
  .nbtrain-static { display: block !important }
  .nbtrain-live { display: none }
  body { margin: 0; padding: 0; font-size: 11px; orphans: 1; widows: 1 }
  .nbtrain-figure { width: 49% !important }
  .nbtrain-wide td[style*=left] { overflow-wrap: anywhere; min-width: 4em }
  tr, .nbtrain-figure, .nbtrain-wide { break-inside: avoid }
}
"""


def write(
    sources: list[RunSource],
    path: locations.Location,
    *,
    compare: bool,
    code: bool,
    group_by: Any = None,
) -> Path | str:
    if not sources:
        raise ValueError("There are no runs to report. Check the folder and the name.")
    if (suffix := PurePath(str(path)).suffix.lower()) in _OTHER_FORMATS:
        raise ValueError(
            f"A report is HTML, so it cannot be a {suffix} file. Name it .html. For a PDF, "
            "open that in a browser, and print it."
        )
    buckets = _BUCKETS // min(len(sources), 128)
    one_of("code", code, (False, True))
    view_model = ViewModel(sources, compare=compare, buckets=buckets, group_by=group_by, code=code)
    view_model.update()
    found = page.within(view_model, MAX_BYTES, report=True)
    title = f"{len(sources)} runs" if compare else found.snapshot.runs[0].name
    document = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta name="nbtrain-format" content="{page.FORMAT}">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<link rel="icon" href="data:,"><title>{escape(title)}</title><style>{_STYLE}</style>'
        f"</head><body>{found.html}</body></html>\n"
    )
    with locations.writing(path) as draft:
        draft.write_bytes(document.encode("ascii", "xmlcharrefreplace"))
    return locations.as_given(path)
