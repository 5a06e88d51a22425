package hostconfig_test

import (
	"testing"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/hostconfig"
)

func TestPrecedenceIsFlagThenVariableThenDefault(t *testing.T) {
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	listen := flags.String("listen", "default", "")
	publicURL := flags.String("public-url", "default", "")
	data := flags.String("data", "default", "")
	require.NoError(t, flags.Parse([]string{"--listen=flag"}))

	env := map[string]string{"TOOLGATE_LISTEN": "variable", "TOOLGATE_PUBLIC_URL": "variable", "TOOLGATE_DATA": ""}
	require.NoError(t, hostconfig.ApplyEnvironment(flags, func(name string) string { return env[name] }))

	assert.Equal(t, "flag", *listen)
	assert.Equal(t, "variable", *publicURL)
	assert.Equal(t, "default", *data)
}

func TestInvalidValueErrorNamesVariable(t *testing.T) {
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.Bool("temporal-tls", false, "")
	require.ErrorContains(t, hostconfig.ApplyEnvironment(flags, func(string) string { return "maybe" }), "TOOLGATE_TEMPORAL_TLS")
}
