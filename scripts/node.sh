#!/bin/sh
# Installs Node.js in .cache/node/bin, and the npm packages that e2e/package.json pins in e2e/node_modules.
set -eu
cd "$(dirname "$0")/.."

min_major=26
prefix=$PWD/.cache/node

is_usable() { [ "$("$1" -p 'parseInt(process.versions.node)' 2>/dev/null || echo 0)" -ge "$min_major" ]; }

link_system_installation() {
	node=$(command -v node) && npm=$(command -v npm) && is_usable "$node" || return 1
	mkdir -p "$prefix/bin" && ln -s "$node" "$npm" "$prefix/bin/"
}

install_with_conda() {
	for conda in micromamba mamba conda; do
		if command -v "$conda" >/dev/null; then
			echo "Installing Node.js from conda-forge into $prefix"
			"$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge nodejs=26
			return
		fi
	done
	return 1
}

install_with_download() {
	release=v26.15.1
	system=$(uname -s | tr '[:upper:]' '[:lower:]')-$(uname -m | sed 's/x86_64/x64/; s/aarch64/arm64/')
	echo "Unpacking Node.js $release into $prefix"
	rm -rf "$prefix" && mkdir -p "$prefix" &&
		curl -fsSL "${NODEJS_ORG_MIRROR:-https://nodejs.org/dist}/$release/node-$release-$system.tar.gz" | tar -xzf - --strip-components 1 -C "$prefix"
}

if ! is_usable "$prefix/bin/node"; then
	rm -rf "$prefix"
	if ! link_system_installation && ! install_with_conda && ! install_with_download; then
		echo "The tests need Node.js $min_major or newer, with npm. Put it on PATH, or install micromamba." >&2
		exit 1
	fi
fi

cd e2e
if ! cmp -s package-lock.json node_modules/.installed; then
	PATH=$prefix/bin:$PATH npm ci --ignore-scripts --no-audit --no-fund --loglevel error
	cp package-lock.json node_modules/.installed
fi
