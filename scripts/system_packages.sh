#!/bin/sh
# The browser tests need Chromium, and the static pictures need Graphviz's dot.
set -eu
missing=""
command -v chromium >/dev/null || missing="$missing chromium"
command -v dot >/dev/null || missing="$missing graphviz"
[ -n "$missing" ] || exit 0

if ! command -v apt-get >/dev/null; then
    echo "Install these, so that 'chromium' and 'dot' are on PATH:$missing" >&2
    exit 1
fi
as_root=""
[ "$(id -u)" = 0 ] || as_root=sudo
echo "Installing:$missing"
$as_root apt-get update -qq
# shellcheck disable=SC2086
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $missing fonts-dejavu-core >/dev/null
