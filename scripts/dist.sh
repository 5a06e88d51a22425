#!/bin/sh
# Usage: dist.sh VERSION OS/ARCH... Writes an archive for each target into dist/, packages for each Linux target, and their checksums.
# TOOLGATE_BIN is a binary that runs on this host, and NFPM is the path of nfpm.
set -eu
version=$1
shift

rm -rf dist
for target in "$@"; do
	name=toolgate_${version}_${target%/*}_${target#*/}
	mkdir -p "dist/$name"
	# -trimpath removes build paths from the binary.
	GOOS=${target%/*} GOARCH=${target#*/} GOFLAGS="${GOFLAGS:-} -trimpath" scripts/build.sh "dist/$name/toolgate" "$version"
	scripts/completions.sh "$TOOLGATE_BIN" "dist/$name/share"
	cp -R README.md CHANGELOG.md docs "dist/$name"
	rm "dist/$name"/docs/*.go
	tar -czf "dist/$name.tar.gz" -C dist "$name"
	if [ "${target%/*}" = linux ]; then
		scripts/package.sh "dist/$name" "$version" "${target#*/}" dist
	fi
	rm -r "dist/$name"
done
cd dist
shasum -a 256 ./toolgate* >SHA256SUMS
