# Scaled-out deployment: PostgreSQL, Temporal and its console, one `serve` process and any number of workers.
# There are no default secrets: docs/deployment.md shows how to write them to .env.
name: toolgate

x-toolgate: &toolgate
  build: .
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 75s # more than twice --drain
  expose: ["9464"] # metrics and health, reachable only from other containers
  healthcheck:
    test: [CMD, toolgate, health, --url, "http://127.0.0.1:9464"]
    interval: 10s
    timeout: 5s
    start_period: 30s
  networks: [default, backend]
  depends_on:
    postgres: {condition: service_healthy}
    temporal-namespace: {condition: service_completed_successfully}

x-toolgate-environment: &toolgate-environment
  TOOLGATE_DATABASE_URL: postgres://toolgate@postgres:5432/toolgate?sslmode=disable
  PGPASSWORD: ${TOOLGATE_DB_PASSWORD:?set it in .env}
  TOOLGATE_TEMPORAL_ADDRESS: temporal:7233
  TOOLGATE_MASTER_KEY: ${TOOLGATE_MASTER_KEY:?set it in .env to 32 random bytes in base64}
  TOOLGATE_PUBLIC_URL: ${TOOLGATE_PUBLIC_URL:-http://localhost:8787}
  TOOLGATE_ALLOW_PRIVATE: ${TOOLGATE_ALLOW_PRIVATE:-}
  TOOLGATE_LOG_FORMAT: json
  TOOLGATE_METRICS_LISTEN: 0.0.0.0:9464
  TOOLGATE_OTLP_ENDPOINT: ${TOOLGATE_OTLP_ENDPOINT:-}
  TOOLGATE_KEEP_RESULTS: ${TOOLGATE_KEEP_RESULTS:-}
  TOOLGATE_KEEP_AUDIT: ${TOOLGATE_KEEP_AUDIT:-}
  TOOLGATE_KEEP_HISTORIES: ${TOOLGATE_KEEP_HISTORIES:-}
  TOOLGATE_UPSTREAM_CA: ${TOOLGATE_UPSTREAM_CA:-} # a file under /certs
  TOOLGATE_PROXY: ${TOOLGATE_PROXY:-}
  TOOLGATE_NO_PROXY: ${TOOLGATE_NO_PROXY:-}
  TOOLGATE_PROXY_BY_NAME: ${TOOLGATE_PROXY_BY_NAME:-}

services:
  toolgate:
    <<: *toolgate
    command: [serve, --listen, "0.0.0.0:8787"]
    environment:
      <<: *toolgate-environment
      TOOLGATE_TLS_CERT: ${TOOLGATE_TLS_CERT:-} # files under /certs
      TOOLGATE_TLS_KEY: ${TOOLGATE_TLS_KEY:-}
      TOOLGATE_OIDC_ISSUER: ${TOOLGATE_OIDC_ISSUER:-}
      TOOLGATE_OIDC_CLIENT_ID: ${TOOLGATE_OIDC_CLIENT_ID:-}
      TOOLGATE_OIDC_EMAIL_CLAIM: ${TOOLGATE_OIDC_EMAIL_CLAIM:-}
      TOOLGATE_OIDC_GROUPS_CLAIM: ${TOOLGATE_OIDC_GROUPS_CLAIM:-}
      TOOLGATE_INTERNET_REACHABLE: ${TOOLGATE_INTERNET_REACHABLE:-}
      TOOLGATE_OIDC_CLIENT_SECRET: ${TOOLGATE_OIDC_CLIENT_SECRET:-}
    ports: ["8787:8787"]
    volumes: ["toolgate:/var/lib/toolgate", "./certs:/certs:ro"]

  worker:
    <<: *toolgate
    # A non-loopback --listen makes the worker public. A local instance may call any private address.
    command: [worker, --listen, "0.0.0.0:8788"]
    environment: *toolgate-environment
    volumes: ["/var/lib/toolgate", "./certs:/certs:ro"] # /var/lib/toolgate contains the stdio servers' home directories
    deploy:
      replicas: ${TOOLGATE_WORKERS:-1}

  postgres:
    image: postgres:18.6-bookworm # for a new major version, see docs/deployment.md
    restart: unless-stopped
    # Error messages can contain row values, so they are sent to the client but not logged.
    command: [postgres, -c, max_connections=300, -c, log_min_messages=log, -c, log_error_verbosity=terse, -c, log_min_error_statement=panic]
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
      TOOLGATE_DB_PASSWORD: ${TOOLGATE_DB_PASSWORD:?set it in .env}
      TEMPORAL_DB_PASSWORD: ${TEMPORAL_DB_PASSWORD:?set it in .env}
    shm_size: 256mb
    networks: [backend]
    volumes:
      - postgres:/var/lib/postgresql
      - ./deploy/databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck:
      # Checks over TCP, because the TCP port opens only after the databases have been created.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
      interval: 5s
      timeout: 5s
      start_period: 1m

  # Creates or upgrades Temporal's schema, and exits.
  temporal-schema:
    image: &temporal-tools temporalio/admin-tools:1.32.4
    command: [sh, /deploy/temporal-schema.sh]
    environment:
      SQL_PLUGIN: postgres12_pgx
      SQL_HOST: postgres
      SQL_PORT: "5432"
      SQL_USER: temporal
      SQL_PASSWORD: ${TEMPORAL_DB_PASSWORD:?set it in .env}
    networks: [backend]
    volumes: ["./deploy:/deploy:ro"]
    depends_on:
      postgres: {condition: service_healthy}

  temporal:
    image: temporalio/server:1.32.4
    restart: unless-stopped
    environment:
      DB: postgres12_pgx
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: ${TEMPORAL_DB_PASSWORD:?set it in .env}
      NUM_HISTORY_SHARDS: ${TEMPORAL_HISTORY_SHARDS:-4} # fixed at the first start; see docs/deployment.md
      SQL_MAX_CONNS: "10"
      SQL_MAX_IDLE_CONNS: "10"
      BIND_ON_IP: 0.0.0.0
      DYNAMIC_CONFIG_FILE_PATH: /deploy/temporal.yaml
    networks: [backend]
    volumes: ["./deploy:/deploy:ro"]
    depends_on:
      temporal-schema: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, nc, -z, 127.0.0.1, "7233"]
      interval: 5s
      timeout: 5s
      start_period: 1m

  # Creates Toolgate's namespace unless it exists, and exits.
  temporal-namespace:
    image: *temporal-tools
    command: [sh, /deploy/temporal-namespace.sh]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    networks: [backend]
    volumes: ["./deploy:/deploy:ro"]
    depends_on:
      temporal: {condition: service_healthy}

  # Temporal's console has no authentication, so it is published only on loopback.
  temporal-console:
    image: temporalio/ui:2.59.0
    restart: unless-stopped
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      TEMPORAL_DEFAULT_NAMESPACE: toolgate
      TEMPORAL_DISABLE_NEWS_FETCH: "true"
      TEMPORAL_NOTIFY_ON_NEW_VERSION: "false"
      TEMPORAL_DISABLE_WRITE_ACTIONS: "true"
    ports: ["127.0.0.1:8233:8080"]
    networks: [console, backend]
    depends_on:
      temporal: {condition: service_healthy}
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8080/healthz"]
      interval: 10s
      timeout: 5s
      start_period: 30s

networks:
  backend:
    internal: true # PostgreSQL and Temporal have no outbound network access
  console: {} # a port cannot be published from an internal network

volumes:
  postgres: {}
  toolgate: {}
