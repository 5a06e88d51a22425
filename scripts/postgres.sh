#!/bin/sh
# Checks that the PostgreSQL server programs are in a directory that Toolgate searches
# (internal/embedded/postgres/binaries.go), and installs them if they are not. It never uses sudo.
# With the argument "second", it also installs another major version for the upgrade test, outside those directories.
set -eu
. "$(dirname "$0")/unpack.sh"

min_major=15
if [ "$(id -u)" -eq 0 ]; then
	prefix=/opt/toolgate/postgres # PostgreSQL will run as another user, who cannot access the home directory of root
else
	prefix=$HOME/.cache/toolgate/postgres
fi

has_command() { command -v "$1" >/dev/null 2>&1; }

get_major() {
	[ -x "$1/initdb" ] || return 0
	"$1/postgres" --version 2>/dev/null | sed -n 's/.*(PostgreSQL) \([0-9]*\).*/\1/p'
}

# Prints the version that a new cluster would get, or nothing.
get_newest_major() (
	IFS=:
	if [ -n "${TOOLGATE_POSTGRES_BIN:-}" ]; then
		set -- $TOOLGATE_POSTGRES_BIN
	else
		set -- $PATH /usr/lib/postgresql/*/bin /usr/pgsql-*/bin \
			/opt/homebrew/opt/postgresql*/bin /usr/local/opt/postgresql*/bin /home/linuxbrew/.linuxbrew/opt/postgresql*/bin \
			/opt/toolgate/postgres/bin "$prefix/bin" ${CONDA_PREFIX:+"$CONDA_PREFIX/bin"}
	fi
	for dir; do get_major "$dir"; done | sort -n | tail -n 1
)

is_installed() {
	major=$(get_newest_major)
	[ "${major:-0}" -ge "$min_major" ]
}

install_with_apt() (
	prepare_apt || return 1
	echo "Unpacking the distribution's PostgreSQL packages into $prefix"
	server=$(run_private_apt apt-cache depends postgresql | sed -n 's/.*Depends: \(postgresql-[0-9][0-9]*\)$/\1/p')
	[ -n "$server" ] || return 1
	version=${server#postgresql-}
	unpack_apt_packages "$prefix/root" "$server" "postgresql-client-$version" && mkdir -p "$prefix/bin" || return 1
	for program in "$prefix/root/usr/lib/postgresql/$version/bin"/*; do
		printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' "$(get_library_path "$prefix/root")" "$program" >"$prefix/bin/${program##*/}"
	done
	chmod +x "$prefix"/bin/*
)

install_with_brew() {
	has_command brew && echo "Installing PostgreSQL with Homebrew" && brew install postgresql@18
}

# Arguments: the prefix and the package specification.
install_from_conda() {
	for conda in micromamba mamba conda; do
		if has_command "$conda"; then
			echo "Installing $2 from conda-forge into $1"
			rm -rf "$1"
			"$conda" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "$2"
			return
		fi
	done
	return 1
}

install_with_conda() { install_from_conda "$prefix" postgresql; }

umask 022
if [ "${1:-}" = second ]; then
	"$0"
	second=18
	[ "$(get_newest_major)" != 18 ] || second=17
	[ "$(get_major "$prefix-second/bin")" = "$second" ] && exit
	install_from_conda "$prefix-second" "postgresql=$second" && exit
	echo "The upgrade test needs PostgreSQL $second in $prefix-second/bin. Install micromamba, or link an installation there." >&2
	exit 1
fi

if [ -n "${TOOLGATE_POSTGRES_BIN:-}" ]; then
	is_installed && exit
	echo "TOOLGATE_POSTGRES_BIN names $TOOLGATE_POSTGRES_BIN, which does not contain PostgreSQL $min_major or newer." >&2
	exit 1
fi
is_installed && exit

echo "Toolgate runs a private PostgreSQL, and this machine has none."
for method in install_with_apt install_with_brew install_with_conda; do
	"$method" && is_installed && exit
done
echo "Could not install PostgreSQL. Install version $min_major or newer with its contrib modules, and put its" >&2
echo "programs on PATH or name their directory in TOOLGATE_POSTGRES_BIN." >&2
exit 1
