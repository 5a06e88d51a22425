#!/bin/sh
# On removal, dpkg passes "remove" and rpm passes 0. Any other argument is an upgrade. Data is never deleted.
set -eu
[ "$1" = remove ] || [ "$1" = 0 ] || exit 0

if grep -qs '^ExecStart=":/usr/bin/toolgate"' /etc/systemd/system/toolgate.service; then
	/usr/bin/toolgate service uninstall || echo "Remove /etc/systemd/system/toolgate.service yourself." >&2
fi

link=/etc/apparmor.d/toolgate
if [ "$(readlink "$link")" = /usr/share/toolgate/apparmor-profile ]; then
	apparmor_parser --remove "$link" 2>/dev/null || true # it fails if the profile is not loaded
	rm "$link"
fi
