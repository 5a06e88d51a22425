#!/bin/sh
# Creates .cache/chromium/chromium for the console tests: a wrapper for the system browser, or for the unpacked Debian package.
set -eu
cd "$(dirname "$0")/.."
. scripts/unpack.sh

prefix=$PWD/.cache/chromium

is_usable() { "$1" --version >/dev/null 2>&1; }

link_system_installation() {
	for name in "${TOOLGATE_CHROMIUM:-}" chromium chromium-browser google-chrome "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"; do
		if program=$(command -v "$name") && is_usable "$program"; then
			printf '#!/bin/sh\nexec "%s" "$@"\n' "$program" >"$prefix/chromium"
			return
		fi
	done
	return 1
}

install_with_apt() (
	echo "Unpacking the distribution's Chromium packages into $prefix"
	prepare_apt && unpack_apt_packages "$prefix/root" chromium chromium-common fonts-dejavu-core || return 1
	printf '<fontconfig><dir>%s</dir><dir>/usr/share/fonts</dir><cachedir>%s</cachedir></fontconfig>\n' \
		"$prefix/root/usr/share/fonts" "$prefix/fonts" >"$prefix/fonts.conf"
	printf '#!/bin/sh\nFONTCONFIG_FILE="%s" LD_LIBRARY_PATH="%s" exec "%s" "$@"\n' \
		"$prefix/fonts.conf" "$(get_library_path "$prefix/root")" "$prefix/root/usr/lib/chromium/chromium" >"$prefix/chromium"
)

is_usable "$prefix/chromium" && exit
for method in link_system_installation install_with_apt; do
	rm -rf "$prefix" && mkdir -p "$prefix"
	"$method" && chmod +x "$prefix/chromium" && is_usable "$prefix/chromium" && exit
done
echo "The console's tests need Chromium or Chrome. Put it on PATH, or name it in TOOLGATE_CHROMIUM." >&2
exit 1
