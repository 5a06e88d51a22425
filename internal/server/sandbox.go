package server

import (
	"cmp"
	"context"
	"crypto/tls"
	"io/fs"
	"net"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"toolgate/connectors/mcpstdio"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/sandbox"
	"toolgate/internal/platform/temporalconn"
)

// sandboxDir is the subdirectory of the data directory with the stdio servers' homes and temporary directories.
const sandboxDir = "sandbox"

// temporalDefaultPorts are the gRPC, HTTP and membership ports of a Temporal server with the default configuration.
var temporalDefaultPorts = []uint16{7233, 7234, 7235, 7236, 7239, 7243, 6933, 6934, 6935, 6936, 6939}

// credentialFileParameter matches a file name in a connection URL or keyword/value string. pgconn does not retain these names.
var credentialFileParameter = regexp.MustCompile(`\b(?:sslkey|passfile|servicefile)\s*=\s*(?:'([^']*)'|([^\s&]+))`)

// configureSandbox returns the paths and services that stdio servers must not access. Call it after the data directory is initialized.
func configureSandbox(ctx context.Context, cfg *Config) (mcpstdio.Sandbox, error) {
	dataDir, err := filepath.Abs(cfg.Backend.DataDir)
	if err != nil {
		return mcpstdio.Sandbox{}, err
	}
	root := filepath.Join(dataDir, sandboxDir)
	secrets, dataDirs := listKeyFiles(cfg), []string{dataDir}
	// The embedded servers need no port rules: PostgreSQL has only a Unix socket, and Temporal requires a client certificate.
	var services []sandbox.Service
	if cfg.Backend.external.DatabaseURL != "" {
		database, err := pgconn.ParseConfig(cfg.Backend.external.DatabaseURL)
		if err != nil {
			return mcpstdio.Sandbox{}, db.ErrInvalidURL
		}
		var sockets []string
		services, sockets = listDatabaseEndpoints(ctx, database)
		services = append(services, listTemporalEndpoints(cfg.Backend.external.Temporal)...)
		secrets, dataDirs = append(secrets, sockets...), append(dataDirs, findServicesDataDirs(sockets)...)
	}
	for _, dir := range dataDirs {
		secrets = append(append(secrets, dir), listSymlinks(dir)...)
	}
	protection := sandbox.Protection{SecretPaths: toAbsolutePaths(append(secrets, root)), ProgramPaths: toAbsolutePaths(listProgramPaths()), Services: services}
	if cfg.maxLandlockABI >= 0 {
		protection.MaxLandlockABI = &cfg.maxLandlockABI
	}
	return mcpstdio.Sandbox{Protection: protection.AddLinkTargets(), Dirs: mcpstdio.PrivateDirs{Root: root}}, nil
}

// listKeyFiles returns the existing paths outside --data from which Toolgate's credentials can be read.
func listKeyFiles(cfg *Config) []string {
	home, _ := os.UserHomeDir() // if it is unknown, the paths below do not exist
	paths := []string{
		cfg.network.keyFile, cfg.Backend.external.Temporal.KeyFile, GetDefaultDataDir(),
		cmp.Or(os.Getenv("PGPASSFILE"), home+"/.pgpass"), cmp.Or(os.Getenv("PGSERVICEFILE"), home+"/.pg_service.conf"),
		cmp.Or(os.Getenv("PGSSLKEY"), home+"/.postgresql/postgresql.key"),
		os.Getenv("OTEL_EXPORTER_OTLP_CLIENT_KEY"), os.Getenv("OTEL_EXPORTER_OTLP_TRACES_CLIENT_KEY"),
		os.Getenv("CREDENTIALS_DIRECTORY"), // systemd's LoadCredential
	}
	for _, match := range credentialFileParameter.FindAllStringSubmatch(cfg.Backend.external.DatabaseURL, -1) {
		decoded, _ := url.PathUnescape(match[2]) // only the URL form is percent-encoded
		paths = append(paths, match[1], match[2], decoded)
	}
	// These flags can contain credentials, which /proc/PID/cmdline shows.
	if slices.ContainsFunc(os.Args, func(arg string) bool {
		name, _, _ := strings.Cut(arg, "=")
		return slices.Contains([]string{"--database-url", "--temporal-api-key", "--proxy"}, name)
	}) {
		paths = append(paths, "/proc")
	}
	return slices.DeleteFunc(paths, func(path string) bool { _, err := os.Stat(path); return err != nil })
}

// listSymlinks returns the links in a data directory, such as a master.key or pg_wal that is stored elsewhere.
// It omits the sandbox directory, in which stdio servers create links.
func listSymlinks(dataDir string) (links []string) {
	_ = fs.WalkDir(os.DirFS(dataDir), ".", func(name string, entry fs.DirEntry, err error) error { // an unreadable directory is skipped
		switch path := filepath.Join(dataDir, name); {
		case err != nil, name == sandboxDir && entry.IsDir():
			return fs.SkipDir
		case entry.Type() == fs.ModeSymlink:
			links = append(links, path)
		}
		return nil
	})
	return links
}

// listProgramPaths returns Toolgate's executable, and the directories in which it searches for PostgreSQL's programs.
func listProgramPaths() []string {
	home, _ := os.UserHomeDir()
	executable, _ := os.Executable()          // an empty path is omitted later
	invokedAs, _ := exec.LookPath(os.Args[0]) // possibly a link to the executable
	binDirs := append(filepath.SplitList(os.Getenv("PATH")), os.Getenv("TOOLGATE_POSTGRES_BIN"))
	if prefix := os.Getenv("CONDA_PREFIX"); prefix != "" {
		binDirs = append(binDirs, filepath.Join(prefix, "bin"))
	}
	paths := append([]string{
		executable, invokedAs, "/opt/toolgate/postgres", home + "/.cache/toolgate/postgres", "/opt/homebrew", "/home/linuxbrew/.linuxbrew", "/usr/local/opt", "/usr/local/Cellar",
	}, binDirs...)
	for _, dir := range toAbsolutePaths(binDirs) {
		paths = append(paths, sandbox.ListProgramPaths(filepath.Join(dir, "postgres"))...) // includes its libraries
	}
	return paths
}

func toAbsolutePaths(paths []string) (absolute []string) {
	for _, path := range paths {
		if full, err := filepath.Abs(path); path != "" && err == nil {
			absolute = append(absolute, full)
		}
	}
	return absolute
}

// listDatabaseEndpoints returns the TCP ports and the Unix sockets of an external PostgreSQL.
func listDatabaseEndpoints(ctx context.Context, database *pgconn.Config) (services []sandbox.Service, sockets []string) {
	for _, server := range append(database.Fallbacks, &pgconn.FallbackConfig{Host: database.Host, Port: database.Port}) {
		if network, address := pgconn.NetworkAddress(server.Host, server.Port); network == "unix" {
			sockets = append(sockets, address)
		} else {
			services = append(services, sandbox.Service{Name: "Toolgate's PostgreSQL", Port: server.Port})
		}
	}
	if len(services) > 0 && requiresCredentials(ctx, database) {
		for index := range services {
			services[index].Authenticated = true
		}
	}
	return services, sockets
}

// requiresCredentials reports whether PostgreSQL requires a password or a client certificate from Toolgate's role.
// A password in the URL does not prove that, because a trust rule ignores it.
func requiresCredentials(ctx context.Context, database *pgconn.Config) bool {
	probe := database.Copy()
	probe.RequireAuth = "!none"
	if conn, err := pgconn.ConnectConfig(ctx, probe); err == nil {
		return conn.Close(ctx) == nil
	}
	if len(cmp.Or(database.TLSConfig, &tls.Config{}).Certificates) == 0 {
		return false
	}
	probe = database.Copy()
	for _, server := range append(probe.Fallbacks, &pgconn.FallbackConfig{TLSConfig: probe.TLSConfig}) {
		if server.TLSConfig != nil {
			server.TLSConfig.Certificates = nil
		}
	}
	conn, err := pgconn.ConnectConfig(ctx, probe)
	if err == nil {
		_ = conn.Close(ctx)
	}
	return err != nil
}

// listTemporalEndpoints returns the ports of an external Temporal that accepts clients without credentials.
func listTemporalEndpoints(temporal temporalconn.Settings) (services []sandbox.Service) {
	if temporal.APIKey != "" || temporal.CertFile != "" {
		return nil
	}
	_, portText, _ := net.SplitHostPort(temporal.Address) // openBackend has validated the address
	port, _ := strconv.ParseUint(portText, 10, 16)
	for _, port := range append([]uint16{uint16(port)}, temporalDefaultPorts...) {
		services = append(services, sandbox.Service{Name: "Toolgate's Temporal", Port: port})
	}
	return services
}

// findServicesDataDirs returns the data directory of each `toolgate services` process that owns one of the PostgreSQL sockets.
func findServicesDataDirs(sockets []string) (dirs []string) {
	for _, socket := range sockets {
		socketDir, err := filepath.EvalSymlinks(filepath.Dir(socket))
		if dir := filepath.Dir(socketDir); err == nil {
			if _, err := os.Stat(filepath.Join(dir, temporalconn.ServicesFile)); err == nil {
				dirs = append(dirs, dir)
			}
		}
	}
	return dirs
}
