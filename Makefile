# Everything builds without cgo and with the same flags, so that all targets share Go's build cache.
export CGO_ENABLED := 0

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
BIN := $(CURDIR)/bin/toolgate
TARGETS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64
PREFIX ?= $(if $(DESTDIR)$(filter 0,$(shell id -u)),/usr/local,$(HOME)/.local)

# Build tools are pinned here and not in go.mod, so that their dependencies never move the product's.
GOLANGCI_LINT_VERSION := v2.16.0
WORKFLOWCHECK_VERSION := v0.6.0
NFPM_VERSION := v2.49.1
GOLANGCI_LINT := .cache/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint
WORKFLOWCHECK := .cache/workflowcheck-$(WORKFLOWCHECK_VERSION)/workflowcheck
NFPM := .cache/nfpm-$(NFPM_VERSION)/nfpm

.PHONY: build install uninstall dist run test race coverage fuzz conformance bench chaos postgres-upgrade-test upgrade-test freeze-release histories generate lint postgres node chromium

build:
	@scripts/build.sh "$(BIN)" "$(VERSION)"

# Under sudo it installs the existing binary, because root has neither the user's Go nor its build cache.
install: $(if $(and $(SUDO_USER),$(wildcard $(BIN))),,build $(if $(DESTDIR),,postgres))
	@scripts/install.sh "$(BIN)" "$(DESTDIR)$(PREFIX)"

uninstall:
	@scripts/install.sh --remove "$(DESTDIR)$(PREFIX)"

# The host's binary generates the shell completions of every target.
dist: build $(NFPM)
	@NFPM="$(NFPM)" TOOLGATE_BIN="$(BIN)" scripts/dist.sh "$(VERSION)" $(TARGETS)

run: postgres build
	exec "$(BIN)" serve $(ARGS)

# Vet is left to lint: here it would first have to analyse the whole Temporal server.
test: postgres node chromium build
	TOOLGATE_BIN="$(BIN)" go test -vet=off -timeout 20m $(ARGS) ./...

race: postgres node
	scripts/race.sh $(ARGS)

# Prints the merged statement coverage of the package and e2e tests. CI does not run it, because it compiles everything a second time.
# Example: make coverage PACKAGES="./e2e ./internal/policy" ARGS="-run TestGateway"
coverage: postgres node chromium
	scripts/coverage.sh $(ARGS)

# Runs each fuzz target for FUZZTIME (default 10s). CI runs only their seed inputs, as part of test.
# Example: make fuzz FUZZ=Redact FUZZTIME=1m
fuzz:
	scripts/fuzz.sh $(ARGS)

# The official MCP conformance suite, which test runs too. This shows each scenario.
conformance: postgres node build
	TOOLGATE_BIN="$(BIN)" go test -vet=off -count=1 -v -run '^TestConformance' $(ARGS) ./e2e

bench: postgres build
	TOOLGATE_BIN="$(BIN)" go run ./bench $(ARGS)

chaos: postgres build
	TOOLGATE_BIN="$(BIN)" go run ./e2e/chaos $(ARGS)

# It is apart from test because it needs a second PostgreSQL version, from conda-forge.
postgres-upgrade-test: build
	@scripts/postgres.sh second
	TOOLGATE_BIN="$(BIN)" go test -vet=off -count=1 -tags upgrades -run '^TestEmbeddedPostgresMajorUpgrade' $(ARGS) ./e2e

# Starts this binary on the data directory of each released commit. It compiles those commits first, so CI does not run it.
upgrade-test: postgres node build
	scripts/build-release.sh $(notdir $(wildcard e2e/testdata/releases/*))
	TOOLGATE_BIN="$(BIN)" go test -vet=off -count=1 -tags upgrades -run '^TestUpgradeFromEveryRelease' $(ARGS) ./e2e

# Run at a released commit: freezes its migrations and public names, and records a backup that every later release must restore.
freeze-release: COMMIT = $(shell git rev-parse --short HEAD)
freeze-release: postgres build
	scripts/build-release.sh $(COMMIT)
	TOOLGATE_BIN="$(BIN)" go test -vet=off -count=1 -tags upgrades -run '^TestRecordReleaseBackup' ./e2e -record-release $(COMMIT)
	TOOLGATE_BIN="$(BIN)" go test -vet=off -count=1 -run '^TestPublicNamesArePinned' ./e2e -record-public-names
	cd migrations && shasum -a 256 *.sql >released.sha256

# Records what this release's workflows do, for every later release to replay.
histories: postgres build
	@test -n "$(RELEASE)" || { echo "name the release: make histories RELEASE=0.2.0"; exit 1; }
	TOOLGATE_BIN="$(BIN)" go test -vet=off -count=1 -run '^TestHistoriesAreRecorded' ./e2e -histories "$(CURDIR)/worker/testdata/histories/$(RELEASE)"

generate:
	go generate ./...

lint: $(GOLANGCI_LINT) $(WORKFLOWCHECK)
	@unformatted=$$(gofmt -l .) && test -z "$$unformatted" || { echo "gofmt would change: $$unformatted"; exit 1; }
	go vet ./...
	go vet -tags noembed,upgrades ./cmd/... ./e2e
	$(GOLANGCI_LINT) run ./...
	$(WORKFLOWCHECK) ./workflows/...
	scripts/check-generated.sh
	go mod tidy -diff

postgres:
	@scripts/postgres.sh

chromium:
	@scripts/chromium.sh

node:
	@scripts/node.sh

$(GOLANGCI_LINT):
	GOBIN="$(CURDIR)/$(@D)" go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)

$(WORKFLOWCHECK):
	GOBIN="$(CURDIR)/$(@D)" go install go.temporal.io/sdk/contrib/tools/workflowcheck@$(WORKFLOWCHECK_VERSION)

$(NFPM):
	GOBIN="$(CURDIR)/$(@D)" go install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION)
