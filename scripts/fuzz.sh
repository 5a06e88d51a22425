#!/bin/sh
# Runs each fuzz target for FUZZTIME, and stops at the first failure. FUZZ is a regular expression that selects targets by name.
# Arguments go to `go test`.
set -eu
cd "$(dirname "$0")/.."

# `go test -fuzz` accepts only one target of one package. Each entry is FILE:TARGET.
targets=$(git grep --untracked -oE '^func Fuzz[[:alnum:]_]*' -- '*_test.go' | sed 's/:func /:/' | grep -E ":.*(${FUZZ:-Fuzz})") ||
	{ echo "No fuzz target matches FUZZ=${FUZZ:-}" >&2; exit 1; }
for target in $targets; do
	package=./$(dirname "${target%:*}")
	echo "== $package ${target#*:}"
	go test -vet=off -run '^$' -fuzz "^${target#*:}\$" -fuzztime "${FUZZTIME:-10s}" "$@" "$package"
done
