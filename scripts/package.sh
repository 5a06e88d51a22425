#!/bin/sh
# Usage: package.sh CONTENT_DIRECTORY VERSION ARCH OUTPUT_DIRECTORY. Writes the .deb and .rpm packages of an unpacked Linux archive.
# NFPM is the path of nfpm.
set -eu

# A package's version starts with a digit and has no hyphen. v0.2.0-rc1 becomes 0.2.0~rc1, which sorts before 0.2.0,
# v0.2.0-3-gabc1234 becomes 0.2.0+3.gabc1234, which sorts after it, and an untagged abc1234 becomes 0.0.0+abc1234.
PACKAGE_VERSION=$(echo "$2" | sed -E 's/^v//; /^[0-9]+\.[0-9]/!s/^/0.0.0+/; s/-([0-9]+)-g/+\1.g/; s/-dirty$/+dirty/; s/-/~/; s/-/./g')
export PACKAGE_VERSION PACKAGE_CONTENT_DIR="$1" PACKAGE_ARCH="$3"
export PACKAGE_MAINTAINER="${PACKAGE_MAINTAINER:-Toolgate maintainers}"

for format in deb rpm; do
	"$NFPM" package --config deploy/package/nfpm.yaml --packager "$format" --target "$4"
done
