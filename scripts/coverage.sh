#!/bin/sh
# Runs the package and end-to-end tests with coverage instrumentation, and prints the merged statement coverage of each package.
# Arguments go to `go test`, and PACKAGES selects the packages to test. The merged profile is bin/coverage/profile.txt.
set -eu
cd "$(dirname "$0")/.."

output_dir=$PWD/bin/coverage
rm -rf "$output_dir" && mkdir -p "$output_dir/data"
go build -cover -coverpkg=toolgate/... -ldflags "-s -w" -o "$output_dir/toolgate" ./cmd/toolgate

# The end-to-end test binaries are not instrumented, because `go test -cover` would override the GOCOVERDIR that toolgate inherits.
# shellcheck disable=SC2086 # one argument for each package
packages=$(go list ${PACKAGES:-./...})
unit_packages=$(echo "$packages" | grep -v -e '^toolgate/e2e' -e '^toolgate/bench' || true)
e2e_packages=$(echo "$packages" | grep '^toolgate/e2e' || true)
status=0
# shellcheck disable=SC2086
if [ -n "$unit_packages" ]; then
	go test -vet=off -count=1 -timeout 30m -cover -coverpkg=toolgate/... "$@" $unit_packages -args -test.gocoverdir="$output_dir/data" >"$output_dir/test.log" || status=1
	sed 's/[[:space:]]*coverage: .*//' "$output_dir/test.log"
fi
# shellcheck disable=SC2086
if [ -n "$e2e_packages" ]; then
	GOCOVERDIR=$output_dir/data TOOLGATE_BIN=$output_dir/toolgate go test -vet=off -count=1 -timeout 30m "$@" $e2e_packages || status=1
fi

go tool covdata textfmt -i="$output_dir/data" -o "$output_dir/profile.txt"
# Each profile line is FILE:RANGE STATEMENT_COUNT EXECUTION_COUNT.
awk 'NR > 1 {
	package = $1; sub(/\/[^\/]*$/, "", package)
	total[package] += $2; total["total"] += $2
	if ($3 > 0) { covered[package] += $2; covered["total"] += $2 }
} END {
	for (package in total) printf "%-60s %5.1f%% of %d statements\n", package, 100 * covered[package] / total[package], total[package]
}' "$output_dir/profile.txt" | sort
exit "$status"
