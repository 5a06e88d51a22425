package launch

// credentialStores are hidden unless they are granted. The paths are relative to the home directory.
// Browser profiles contain the console's session cookie, and shell histories can contain keys.
var credentialStores = []string{
	".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".oci", ".config/gcloud", ".config/gh", ".config/glab-cli", ".config/hub", ".config/doctl",
	".config/op", ".1password", ".config/rclone", ".config/sops", ".config/containers/auth.json", ".config/github-copilot", ".terraform.d/credentials.tfrc.json",
	".netrc", ".git-credentials", ".config/git/credentials", ".pypirc", ".gem/credentials", ".cargo/credentials", ".cargo/credentials.toml",
	".vault-token", ".pgpass", ".my.cnf", ".password-store", ".pki", ".local/share/keyrings", ".local/share/kwalletd", ".local/share/toolgate",
	".bash_history", ".zsh_history", ".local/share/fish/fish_history", ".local/share/atuin",
	".mozilla", ".thunderbird", ".config/mozilla", ".config/google-chrome", ".config/chromium", ".config/microsoft-edge", ".config/BraveSoftware",
	".config/Slack", ".var/app", "snap/firefox", "snap/chromium",
	"Library/Keychains", "Library/Cookies", "Library/Safari", "Library/Containers", "Library/Group Containers", "Library/Application Support",
}

// credentialVariables relocate a credential store.
var credentialVariables = []string{"AWS_SHARED_CREDENTIALS_FILE", "AZURE_CONFIG_DIR", "CLOUDSDK_CONFIG", "DOCKER_CONFIG", "GH_CONFIG_DIR", "GNUPGHOME", "KUBECONFIG"}

// startupFiles are never writable, even if the working directory contains them or their targets. The paths are relative to the home directory.
var startupFiles = []string{
	".profile", ".bashrc", ".bash_profile", ".bash_login", ".bash_logout", ".bash_aliases", ".zshenv", ".zprofile", ".zshrc", ".zlogin", ".zlogout",
	".config/fish", ".config/fish/config.fish", ".config/nushell", ".config/nushell/config.nu", ".config/nushell/env.nu",
	".config/environment.d", ".config/autostart", ".config/systemd",
}

// installationEntries are the siblings of a bin directory that its programs load.
var installationEntries = []string{"lib", "lib64", "libexec", "include", "pkg", "src", "go.env", "pyvenv.cfg"}

// toolchainVariables name toolchains and certificates, which may be outside the home directory.
var toolchainVariables = []string{
	"GOROOT", "GOPATH", "JAVA_HOME", "RUSTUP_HOME", "NVM_DIR", "PYENV_ROOT", "VIRTUAL_ENV", "CONDA_PREFIX", "ANDROID_HOME", "DOTNET_ROOT",
	"SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS",
}

// toolchainCaches are writable. A path is relative to the home directory, and the variable, if it is set, replaces it.
var toolchainCaches = []struct{ program, path, variable string }{
	{"go", ".cache/go-build", "GOCACHE"}, {"go", "go/pkg/mod", "GOMODCACHE"}, {"go", "go/pkg/sumdb", ""},
	{"npm", ".npm", "npm_config_cache"}, {"yarn", ".cache/yarn", "YARN_CACHE_FOLDER"}, {"pnpm", ".local/share/pnpm/store", ""}, {"pnpm", ".cache/pnpm", ""},
	{"bun", ".bun/install/cache", ""}, {"deno", ".cache/deno", "DENO_DIR"},
	{"pip", ".cache/pip", "PIP_CACHE_DIR"}, {"uv", ".cache/uv", "UV_CACHE_DIR"},
	{"cargo", ".cargo/registry", ""}, {"cargo", ".cargo/git", ""}, {"mvn", ".m2/repository", ""}, {"ccache", ".cache/ccache", "CCACHE_DIR"},
}
