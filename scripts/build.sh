#!/bin/sh
# Usage: build.sh OUTPUT VERSION. Builds the binary, and reports progress every 15 seconds.
set -eu

build_log=$(mktemp)
trap 'rm -f "$build_log"' EXIT
trap 'exit 130' INT TERM

count_lines() { grep -c "$@" || true; }

# Listing the packages also downloads their modules, which Go reports itself.
stale_packages=$(go list -deps -f '{{if .Stale}}{{.ImportPath}}{{end}}' ./cmd/toolgate)
package_count=$(echo "$stale_packages" | count_lines .)
if [ "$package_count" -gt 200 ]; then
	echo "Compiling $package_count packages, the Temporal server among them. This takes about five minutes on two cores, and only once."
fi

# Without debug information the link takes half as long; stack traces do not need it.
go build -v -ldflags "-s -w -X main.version=$2" -o "$1" ./cmd/toolgate 2>"$build_log" &
build_pid=$!
trap 'kill "$build_pid" 2>/dev/null; exit 130' INT TERM

seconds=0
while kill -0 "$build_pid" 2>/dev/null; do
	sleep 1
	seconds=$((seconds + 1))
	if [ $((seconds % 15)) -eq 0 ]; then
		echo "  $seconds s: $(count_lines . "$build_log") of $package_count packages compiled"
	fi
done
if ! wait "$build_pid"; then
	grep -Ev '^[[:alnum:]_./~-]+$' "$build_log" >&2 # all but the package names
	exit 1
fi
echo "Built $1"
