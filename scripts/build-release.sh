#!/bin/sh
# Usage: build-release.sh COMMIT... Builds each released commit as .cache/releases/COMMIT/toolgate, unless that file exists.
set -eu
cd "$(dirname "$0")/.."

for commit in "$@"; do
	binary=$PWD/.cache/releases/$commit/toolgate
	[ -x "$binary" ] && continue
	source=$PWD/.cache/releases/$commit/source
	rm -rf "$source" && mkdir -p "$source"
	git archive --output "$source.tar" "$commit"
	tar -xf "$source.tar" -C "$source"
	(cd "$source" && scripts/build.sh "$binary" "$commit")
	rm -r "$source" "$source.tar"
done
