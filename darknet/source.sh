#!/bin/sh
# Usage: source.sh OUT [TARBALL]
# Saves darknet's pinned source as OUT: the given tarball, or Debian's source package from the
# mirror that this system already uses. Needs no root, and changes nothing in apt's own state.
set -eu
NAME=darknet_0.0.0+git20180914.61c9d02e.orig.tar.xz
SHA256=ec536ae11853846aab96183d8ec18730a46cce71f7d935768d235029329f9e93

out=$1
tarball=${2:-}
if [ -z "$tarball" ]; then
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    mkdir -p "$work/parts" "$work/lists/partial" "$work/cache/archives/partial"
    for file in /etc/apt/sources.list /etc/apt/sources.list.d/*; do
        [ -r "$file" ] || continue
        sed -e '/^deb-src /d' -e 's/^deb /deb-src /' -e 's/^Types:.*/Types: deb-src/' \
            "$file" >"$work/parts/${file##*/}"
    done
    set -- -q -oAcquire::Retries=1 -oDir::Etc::SourceList=/dev/null \
        -oDir::Etc::SourceParts="$work/parts" -oDir::State::Lists="$work/lists" \
        -oDir::Cache="$work/cache"
    # Other repositories may offer no sources. Only the download has to succeed.
    apt-get "$@" update || true
    tarball=$work/$NAME
    if ! (cd "$work" && apt-get "$@" source --download-only darknet) || [ ! -f "$tarball" ]; then
        echo "apt cannot fetch $NAME here." >&2
        echo "Pass --source with the URL of a Debian mirror, or with your copy of that file." >&2
        exit 1
    fi
fi

found=$(sha256sum <"$tarball" | cut -d' ' -f1)
if [ "$found" != "$SHA256" ]; then
    echo "Expected $NAME with SHA-256 $SHA256, found $found. Download it again." >&2
    exit 1
fi
cp "$tarball" "$out"
