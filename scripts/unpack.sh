# Unpacks the distribution's packages into a directory. Unlike installing them, this needs no privileges, and starts no service.
# Other scripts source this, and call prepare_apt and then unpack_apt_packages in a subshell.

# Runs apt-get or apt-cache with private package lists.
run_private_apt() {
	program=$1
	shift
	"$program" -o "Dir::State::Lists=$apt_dir/lists" -o "Dir::Cache=$apt_dir" -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)" "$@"
}

prepare_apt() {
	command -v apt-get >/dev/null && command -v dpkg-deb >/dev/null && apt_dir=$(mktemp -d) || return 1
	trap 'rm -rf "$apt_dir"' EXIT
	mkdir -p "$apt_dir/lists/partial" "$apt_dir/archives/partial"
	run_private_apt apt-get -qq update
}

# unpack_apt_packages DIRECTORY PACKAGE... also unpacks the dependencies that are not installed.
unpack_apt_packages() {
	root=$1
	shift
	run_private_apt apt-get -qq --download-only --no-install-recommends --reinstall install "$@" && mkdir -p "$root" || return 1
	for package in "$apt_dir"/archives/*.deb; do
		dpkg-deb --extract "$package" "$root" || return 1
	done
}

# Prints the LD_LIBRARY_PATH for the programs in a directory.
get_library_path() {
	libraries=$(printf '%s:' "$1"/usr/lib/*-linux-* "$1"/usr/lib/*-linux-*/pulseaudio "$1"/lib/*-linux-*)
	echo "${libraries%:}"
}
