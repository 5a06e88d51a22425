#!/bin/sh
# Usage: completions.sh BINARY SHARE_DIRECTORY. Writes the completion scripts at the paths that bash, zsh and fish search.
set -eu
umask 022

mkdir -p "$2/bash-completion/completions" "$2/zsh/site-functions" "$2/fish/vendor_completions.d"
"$1" completion bash >"$2/bash-completion/completions/toolgate"
"$1" completion zsh >"$2/zsh/site-functions/_toolgate"
"$1" completion fish >"$2/fish/vendor_completions.d/toolgate.fish"
