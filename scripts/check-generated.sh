#!/bin/sh
# Fails if `go generate` changes anything, whether or not the working tree has other edits.
set -eu

temp_dir=$(mktemp -d)
trap 'rm -rf "$temp_dir"' EXIT

write_tree() {
	GIT_INDEX_FILE=$temp_dir/index git add --all
	GIT_INDEX_FILE=$temp_dir/index git write-tree
}

before=$(write_tree)
go generate ./...
after=$(write_tree)
if [ "$before" != "$after" ]; then
	git diff --stat "$before" "$after"
	echo "Generated code was stale, and has been regenerated: commit it." >&2
	exit 1
fi
