#!/bin/sh
# Runs the package tests under the race detector, which needs cgo and so a C compiler. Arguments go to `go test`.
# It omits the packages that link Temporal's server, which would be compiled a second time, and those that only test the built binary.
set -eu
cd "$(dirname "$0")/.."

packages=$(go list -test -f '{{if eq .Name "main"}}{{.ImportPath}} {{join .Deps " "}}{{end}}' ./... |
	grep -v -e ' go\.temporal\.io/server/' -e '^toolgate/e2e' | sed -n 's/\.test .*//p')
# shellcheck disable=SC2086 # one argument for each package
GORACE=atexit_sleep_ms=0 CGO_ENABLED=1 exec go test -race -vet=off -timeout 20m "$@" $packages
