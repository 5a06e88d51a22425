package cli

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"toolgate/internal/cli/term"
)

// login is an instance's URL with a user's API key.
type login struct {
	URL string `json:"url"`
	Key string `json:"key"`
}

// getConfigDir returns $XDG_CONFIG_HOME or ~/.config, also on macOS.
func getConfigDir() (string, error) {
	if configDir := os.Getenv("XDG_CONFIG_HOME"); filepath.IsAbs(configDir) {
		return configDir, nil
	}
	home, err := os.UserHomeDir()
	return filepath.Join(home, ".config"), err
}

// getLoginPath returns the file in which `toolgate login` stores a login.
func getLoginPath() (string, error) {
	configDir, err := getConfigDir()
	if err != nil {
		return "", err
	}
	return filepath.Join(configDir, "toolgate", "login.json"), nil
}

// applyStoredLogin returns the stored login, unless there is none or target names another instance. Then it returns target.
func applyStoredLogin(target login) (login, error) {
	path, _ := getLoginPath() // without a home directory, the empty path does not exist
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return target, nil
	}
	var stored login
	if err != nil || json.Unmarshal(text, &stored) != nil || stored.URL == "" || stored.Key == "" {
		return target, newExitError(exitAuth, "%s is unreadable or invalid; run 'toolgate login URL' or 'toolgate logout'", path)
	}
	if target.URL != "" && strings.TrimRight(target.URL, "/") != stored.URL {
		return target, nil
	}
	return stored, nil
}

// saveLogin replaces the file at path atomically. Only the user can read it.
func saveLogin(path string, l login) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	file, err := os.CreateTemp(filepath.Dir(path), "login-")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(file.Name()) }()
	if err := errors.Join(json.MarshalWrite(file, l), file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), path)
}

func newLoginCommand(loader *envLoader) *cobra.Command {
	return &cobra.Command{
		Use: "login URL", Short: "Store an instance's URL and your API key for the other commands", Args: cobra.ExactArgs(1),
		Long: "Reads your API key from a prompt or from standard input, checks it, and stores it in ~/.config/toolgate/login.json.",
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx, terminal := cmd.Context(), term.New(loader.printJSON)
			var key string
			path, err := getLoginPath()
			if err == nil && terminal.IsStdinTerminal {
				key, err = terminal.PromptSecret(ctx, "API key")
			} else if err == nil {
				key, err = terminal.ReadFile(ctx, "-")
			}
			if err != nil || trimSpaceAndBOM(key) == "" || args[0] == "" {
				return cmp.Or(err, newExitError(exitUsage, "the URL or the API key is empty; enter the key at the prompt, or pass it on standard input"))
			}
			client, err := loader.host.newClient(args[0], key)
			if err != nil {
				return err
			}
			user, err := client.Get[jsontext.Value](ctx, "/api/me")
			if err == nil {
				err = saveLogin(path, login{client.URL, client.Key})
			}
			return terminal.PrintResult(user, err, func() { terminal.Err.PrintSuccess("Logged in to %s. The key is in %s\n", client.URL, path) })
		},
	}
}

func newLogoutCommand(loader *envLoader) *cobra.Command {
	return &cobra.Command{
		Use: "logout", Short: "Delete the API key that 'toolgate login' stored", Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			path, err := getLoginPath()
			if err == nil {
				err = os.RemoveAll(path)
			}
			if err == nil {
				term.New(loader.printJSON).Err.PrintSuccess("Logged out. The key stays valid until you revoke it\n")
			}
			return err
		},
	}
}
