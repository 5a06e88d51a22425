package cli

import (
	"bytes"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"net/http"

	"toolgate/connectors"
	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/term"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/platform/jsonapi"
)

// updateToolFilter restricts u's existing connection c by the includeTools and excludeTools that u sets, and refreshes c's tools if that
// changes its filter. It never restores a tool that c omits.
func updateToolFilter(ctx context.Context, env *Env, u upstream, c catalog.Connection) error {
	var config map[string]jsontext.Value
	var current, imported connectors.ToolFilter
	if err := errors.Join(json.Unmarshal(c.Config, &config), json.Unmarshal(c.Config, &current), json.Unmarshal(jsonapi.MustMarshal(u.ConfigValues), &imported)); err != nil {
		return err
	}
	restricted := jsonapi.MustMarshal(current.Intersect(imported))
	if bytes.Equal(restricted, jsonapi.MustMarshal(current.Intersect(current))) { // the second operand is current with sorted lists
		return nil
	}
	delete(config, "includeTools")
	delete(config, "excludeTools")
	if err := json.Unmarshal(restricted, &config); err != nil {
		return err
	}
	if _, err := env.Client.Fetch(ctx, http.MethodPatch, apiclient.BuildConnectionPath(c.ID, ""), map[string]map[string]jsontext.Value{"config": config}); err != nil {
		return err
	}
	env.Term.Err.PrintSuccess("Updated which tools %s omits.", term.Bold.Apply(c.Name))
	_, err := env.Client.Fetch(ctx, http.MethodPost, apiclient.BuildConnectionPath(c.ID, "/catalog/refresh"), nil)
	return err
}
