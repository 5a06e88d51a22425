// Package hostconfig reads and writes a process's configuration on its host:
// TOOLGATE_* environment variables, PEM files, and private or locked files in the data directory.
package hostconfig

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/pflag"
)

// GetVariableName returns the environment variable of flag, such as TOOLGATE_PUBLIC_URL for --public-url.
func GetVariableName(flag string) string {
	return "TOOLGATE_" + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

// ApplyEnvironment sets each flag that is absent from the command line to the value of its variable, unless that is empty.
func ApplyEnvironment(flags *pflag.FlagSet, getenv func(name string) string) error {
	var errs []error
	flags.VisitAll(func(flag *pflag.Flag) {
		value := getenv(GetVariableName(flag.Name))
		if flag.Changed || value == "" || flag.Name == "help" || flag.Name == "version" {
			return
		}
		if err := flags.Set(flag.Name, value); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", GetVariableName(flag.Name), err))
		}
	})
	return errors.Join(errs...)
}
