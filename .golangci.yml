version: "2"

run:
  tests: true
  build-tags: [upgrades]
  timeout: 20m

linters:
  default: none
  enable:
    - bodyclose
    - depguard
    - errcheck
    - errorlint
    - govet
    - ineffassign
    - staticcheck
    - unused
  exclusions:
    rules:
      # Toolgate also serves the earlier MCP revisions, in which these features are current.
      - linters: [staticcheck]
        text: "SA1019: .* deprecated as of protocol version 2026-07-28"
  settings:
    # The import rules of docs/architecture.md. An entry is a prefix, or an exact match if it ends in $. The longest match wins.
    depguard:
      rules:
        platform:
          list-mode: lax
          files: ["${base-path}/internal/platform/**", "${base-path}/migrations/**", "!$test"]
          allow:
            - toolgate/internal/platform
          deny:
            - {pkg: toolgate/, desc: outside the permitted layers}
        access-and-policy:
          list-mode: lax
          files: ["${base-path}/internal/access/**", "${base-path}/internal/policy/**", "!$test"]
          allow:
            - toolgate/internal/platform/apierror
            - toolgate/internal/platform/ids
            - toolgate/internal/platform/jsonapi
            - toolgate/internal/platform/redact
            - toolgate/internal/policy/
          deny:
            - {pkg: toolgate/, desc: outside the permitted layers}
            - {pkg: github.com/jackc/pgx, desc: a decision does no I/O}
            - {pkg: net/http, desc: a decision does no I/O}
        connectors:
          list-mode: lax
          files: ["${base-path}/connectors/**", "!$test"]
          allow:
            - toolgate/internal/platform
            - toolgate/connectors
          deny:
            - {pkg: toolgate/, desc: outside the permitted layers}
        embedded:
          list-mode: lax
          files: ["${base-path}/internal/embedded/**", "!$test"]
          allow:
            - toolgate/internal/platform
            - toolgate/internal/embedded
          deny:
            - {pkg: toolgate/, desc: outside the permitted layers}
        audit:
          list-mode: lax
          files: ["${base-path}/internal/audit/**", "!$test"]
          allow:
            - toolgate/internal/platform
            - toolgate/internal/access
            - toolgate/internal/audit
          deny:
            - {pkg: toolgate/, desc: outside the permitted layers}
        auth:
          list-mode: lax
          files: ["${base-path}/internal/auth/**", "!$test"]
          allow:
            - toolgate/internal/platform
            - toolgate/internal/access
            - toolgate/internal/audit
            - toolgate/internal/auth
          deny:
            - {pkg: toolgate/, desc: outside the permitted layers}
        configuration:
          list-mode: lax
          files: ["${base-path}/internal/configuration/**", "!$test"]
          allow:
            - toolgate/internal/platform
            - toolgate/internal/access
            - toolgate/internal/audit
            - toolgate/internal/auth
            - toolgate/internal/policy
            - toolgate/connectors$
            - toolgate/internal/configuration
          deny:
            - {pkg: toolgate/, desc: outside the permitted layers}
        execution:
          list-mode: lax
          files: ["${base-path}/internal/execution/**", "!$test"]
          allow:
            - toolgate/internal/platform
            - toolgate/internal/access
            - toolgate/internal/audit
            - toolgate/internal/auth
            - toolgate/internal/policy
            - toolgate/connectors$
            - toolgate/internal/configuration
            - toolgate/internal/execution
          deny:
            - {pkg: toolgate/, desc: outside the permitted layers}
        management:
          list-mode: lax
          files: ["${base-path}/internal/management/**", "!$test"]
          allow:
            - toolgate/internal/platform
            - toolgate/internal/access
            - toolgate/internal/audit
            - toolgate/internal/auth
            - toolgate/internal/policy
            - toolgate/connectors$
            - toolgate/internal/configuration
            - toolgate/internal/execution
            - toolgate/internal/management
            - toolgate/connectors/openapi
          deny:
            - {pkg: toolgate/, desc: outside the permitted layers}
        operations:
          list-mode: lax
          files: ["${base-path}/internal/operations/**", "!$test"]
          allow:
            - toolgate/internal/platform
            - toolgate/internal/access
            - toolgate/internal/audit
            - toolgate/internal/auth
            - toolgate/internal/policy
            - toolgate/connectors$
            - toolgate/internal/configuration
            - toolgate/internal/execution
            - toolgate/internal/operations
            - toolgate/migrations
          deny:
            - {pkg: toolgate/, desc: outside the permitted layers}
        api:
          list-mode: lax
          files: ["${base-path}/api/**", "!$test"]
          allow:
            - toolgate/internal/platform
            - toolgate/internal/access
            - toolgate/internal/audit
            - toolgate/internal/auth
            - toolgate/internal/policy
            - toolgate/connectors$
            - toolgate/internal/configuration
            - toolgate/internal/execution
            - toolgate/internal/management
            - toolgate/api
          deny:
            - {pkg: toolgate/, desc: outside the permitted layers}
            - {pkg: toolgate/internal/platform/db, desc: only services run SQL}
            - {pkg: github.com/jackc/pgx, desc: only services run SQL}
        cli:
          list-mode: lax
          files: ["${base-path}/internal/cli/**", "!$test"]
          allow:
            - toolgate/internal/platform
            - toolgate/internal/access
            - toolgate/internal/audit
            - toolgate/internal/auth
            - toolgate/internal/policy
            - toolgate/connectors$
            - toolgate/internal/configuration
            - toolgate/internal/execution
            - toolgate/internal/management
            - toolgate/internal/cli
          deny:
            - {pkg: toolgate/, desc: outside the permitted layers}
            - {pkg: toolgate/internal/platform/db, desc: only services run SQL}
            - {pkg: github.com/jackc/pgx, desc: only services run SQL}
        activities:
          list-mode: lax
          files: ["${base-path}/activities/**", "!$test"]
          allow:
            - toolgate/internal/platform
            - toolgate/internal/access
            - toolgate/internal/audit
            - toolgate/internal/auth
            - toolgate/internal/policy
            - toolgate/connectors$
            - toolgate/internal/configuration
            - toolgate/internal/execution
            - toolgate/internal/management
            - toolgate/internal/operations
          deny:
            - {pkg: toolgate/, desc: outside the permitted layers}
        workflows:
          list-mode: lax
          files: ["${base-path}/workflows/**", "!$test"]
          allow:
            - toolgate/activities
            - toolgate/internal/platform/ids
          deny:
            - {pkg: toolgate/, desc: outside the permitted layers}
        worker:
          list-mode: lax
          files: ["${base-path}/worker/**", "!$test"]
          allow:
            - toolgate/workflows
            - toolgate/activities
            - toolgate/internal/execution
            - toolgate/internal/platform
          deny:
            - {pkg: toolgate/, desc: outside the permitted layers}
        server:
          list-mode: lax
          files: ["${base-path}/internal/server/**", "!$test"]
          deny:
            - {pkg: toolgate/internal/cli, desc: cmd/toolgate imports it}
            - {pkg: toolgate/internal/embedded, desc: cmd/toolgate imports it}
        gin:
          list-mode: lax
          files: [$all, "!$test", "!${base-path}/api/**"]
          deny:
            - {pkg: github.com/gin-gonic/gin, desc: not permitted in this layer}
        cobra:
          list-mode: lax
          files: [$all, "!$test", "!${base-path}/cmd/**", "!${base-path}/internal/cli/**"]
          deny:
            - {pkg: github.com/spf13/cobra, desc: not permitted in this layer}
        temporal-server:
          list-mode: lax
          files: [$all, "!$test", "!${base-path}/internal/embedded/**"]
          deny:
            - {pkg: go.temporal.io/server, desc: not permitted in this layer}
        temporal-sdk:
          list-mode: lax
          files: [$all, "!$test", "!${base-path}/activities/**", "!${base-path}/workflows/**", "!${base-path}/worker/**", "!${base-path}/internal/platform/temporalconn/**", "!${base-path}/internal/embedded/**", "!${base-path}/internal/server/**", "!${base-path}/e2e/**", "!${base-path}/bench/**"]
          deny:
            - {pkg: go.temporal.io/sdk, desc: not permitted in this layer}

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
