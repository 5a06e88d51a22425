#!/bin/sh
# Migrates Temporal's two databases to the schema version of temporal-sql-tool. Idempotent.
set -eu

prepare() {
	temporal-sql-tool --database "$1" setup-schema --version 0.0
	temporal-sql-tool --database "$1" update-schema --schema-name "postgresql/v12/$2"
}

prepare temporal temporal
prepare temporal_visibility visibility
