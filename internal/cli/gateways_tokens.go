package cli

import (
	"context"
	"net/http"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/configuration/gateway"
)

func printGatewayTokens(_ context.Context, env *Env, g gateway.Detail) error {
	header := term.NewHeader("ID", "EXPIRES", "LAST USED", "NAME")
	return env.Term.PrintList(apiclient.FilterActiveTokens(g.Tokens), nil, "The gateway has no active tokens.", header, func(t gateway.Token) term.Row {
		return term.Row{t.ID, formatOptionalDate(t.ExpiresAt), formatOptionalDate(t.LastUsedAt), term.Bold.Apply(t.Name)}
	})
}

func revokeGatewayToken(ctx context.Context, env *Env, g gateway.Detail, args []string) error {
	token, err := apiclient.FindUnique("token", args[0], apiclient.FilterActiveTokens(g.Tokens), apiclient.PersonalTokens.Identify)
	if err != nil {
		return err
	}
	return sendChange(ctx, env, http.MethodPost, env.Company.BuildGatewayPath("/gateway-tokens/"+string(token.ID)+"/revoke"), apiclient.Fields{}, "Revoked the token", token.Name)
}
