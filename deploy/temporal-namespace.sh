#!/bin/sh
# Creates Toolgate's namespace unless it exists. Retries, because Temporal opens its port before it can serve requests.
set -eu

for _ in $(seq 30); do
	if temporal operator namespace describe --namespace toolgate >/dev/null 2>&1 ||
		temporal operator namespace create --namespace toolgate --retention 24h; then
		exit 0
	fi
	sleep 2
done
exit 1
