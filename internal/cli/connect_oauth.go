package cli

import (
	"context"

	"github.com/spf13/cobra"

	"toolgate/internal/management/apps"
)

// oauthFlags are the flags of connect that select OAuth and configure a manually registered client.
type oauthFlags struct {
	authMode, clientID string
	secret, key        secretSource
}

func (f *oauthFlags) registerFlags(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&f.authMode, "auth", "", "`mode`: oauth to sign in, or none to skip the sign-in of a server that also works without it; detected by default")
	flags.StringVar(&f.clientID, "oauth-client-id", "", "`ID` of an OAuth client that you registered with the provider; pass other settings as --set oauth:=JSON")
	f.secret.registerFlags(flags, "oauth-secret", "the OAuth client's secret")
	f.key.registerFlags(flags, "oauth-key", "the OAuth client's private key and certificate, in PEM,")
	cmd.MarkFlagsMutuallyExclusive("oauth-secret-env", "oauth-secret-file", "oauth-key-env", "oauth-key-file")
	completeFlag(cmd, "auth", cobra.FixedCompletions([]string{"none", "oauth"}, cobra.ShellCompDirectiveNoFileComp))
}

func (f oauthFlags) hasClient() bool { return f != oauthFlags{authMode: f.authMode} }

// applyTo adds the flags' values to request.
func (f oauthFlags) applyTo(ctx context.Context, env *Env, request *apps.ConnectRequest) error {
	secret, err := readOptionalSecret(ctx, env, f.secret)
	if err != nil {
		return err
	}
	key, err := readOptionalSecret(ctx, env, f.key)
	for name, value := range map[string]string{"oauth.clientId": f.clientID, "oauth.clientSecret": secret, "oauth.key": key} {
		if value != "" {
			request.CredentialValues[name] = value
		}
	}
	request.AuthMode = f.authMode
	return err
}
