#!/bin/sh
# Usage: install.sh BINARY PREFIX, or install.sh --remove PREFIX. Installs or removes the binary and its shell completions.
set -eu
umask 022
prefix=$2

if [ "$1" = --remove ]; then
	rm -f "$prefix/bin/toolgate" "$prefix/share/bash-completion/completions/toolgate" \
		"$prefix/share/zsh/site-functions/_toolgate" "$prefix/share/fish/vendor_completions.d/toolgate.fish"
	exit
fi

mkdir -p "$prefix/bin"
# The rename is atomic, so a hook that starts during an upgrade never runs a partial file.
install -m 755 "$1" "$prefix/bin/toolgate.new"
mv -f "$prefix/bin/toolgate.new" "$prefix/bin/toolgate"
"$(dirname "$0")/completions.sh" "$1" "$prefix/share"
echo "Installed $prefix/bin/toolgate"
case :$PATH: in
*:"$prefix/bin":*) ;;
*) echo "That directory is not on your PATH." ;;
esac
