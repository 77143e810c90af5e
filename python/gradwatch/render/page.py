"""A report as one HTML file with the whole viewer in it, which needs no network."""

import html
import json

from gradwatch.format.packing import pack
from gradwatch.format.types import (
    Report,
)
from gradwatch.render.assets import read_asset
from gradwatch.render.language import in_its_language, language_of
from gradwatch.render.prose import plain
from gradwatch.render.text import to_fallback
from gradwatch.wording import say

_PAGE = """\
<!doctype html>
<html lang="{language}" class="gw-page">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>html, body, #viewer {{ height: 100%; margin: 0 }}</style>
</head>
<body>
<noscript><pre>{text}</pre></noscript>
<main id="viewer"></main>
<script id="report" type="application/json">{report}</script>
<script id="engine" type="application/json">{engine}</script>
<script>{viewer}</script>
<template id="licences">
This page embeds Graphviz under the Eclipse Public License 2.0. Its source code is available
under that licence at https://gitlab.com/graphviz/graphviz

{licences}
</template>
</body>
</html>
"""


@in_its_language
def to_page(report: Report) -> str:
    title = say("quiz.title") if "quiz" in report else f"gradwatch: {plain(report['headline'])}"
    return _PAGE.format(
        language=html.escape(language_of(report)),
        title=html.escape(title),
        text=html.escape(to_fallback(report)),
        report=_script_json(pack(report)),
        engine=_script_json(read_asset("layout-worker.js")),
        viewer=read_asset("standalone.js"),
        licences=html.escape(read_asset("licenses.txt")),
    )


def _script_json(value: object) -> str:
    """JSON that cannot end its script element, whatever the strings in it say."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
