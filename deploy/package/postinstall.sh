#!/bin/sh
# Runs after an installation or an upgrade, under dpkg and rpm.
set -eu

profile=/usr/share/toolgate/apparmor-profile
link=/etc/apparmor.d/toolgate
if [ -f "$profile" ] && [ -f /etc/apparmor.d/abi/4.0 ]; then
	[ -e "$link" ] || ln -sf "$profile" "$link"
	if aa-enabled --quiet 2>/dev/null; then
		apparmor_parser --replace "$link" || echo "AppArmor did not load $link; see 'toolgate doctor'." >&2
	fi
fi

if ! grep -qs '^ExecStart=":/usr/bin/toolgate"' /etc/systemd/system/toolgate.service; then
	echo "Start Toolgate with 'toolgate service install', or try 'toolgate demo'."
elif [ -d /run/systemd/system ]; then
	systemctl try-restart toolgate.service || echo "Toolgate did not restart; see 'toolgate service status'." >&2
fi
