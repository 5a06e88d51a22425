// Package httpapi is the connector for plain HTTP APIs. An agent supplies a method and a URL.
// The connection restricts the URL to an allowlist, and adds the credential.
package httpapi

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"slices"
	"strings"

	"toolgate/connectors"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
)

// NewKind returns the rest_api connector.
func NewKind(client *egress.Client, instanceLimits limits.Limits) connectors.Kind {
	return connectors.Kind{
		Transport:       "rest_api",
		ApplicationType: "rest_api",
		ProviderType:    "rest_api",
		HasStaticTools:  true,
		Open: func(connection connectors.Connection) (connectors.Upstream, error) {
			return openUpstream(client, instanceLimits, connection)
		},
	}
}

type config struct {
	connectors.Settings
	Allow             []string `json:"allow" validate:"required,min=1,max=1000"`
	IdempotencyHeader string   `json:"idempotencyHeader"`
}

type upstream struct {
	*Sender
	allow allowlist
}

func openUpstream(client *egress.Client, instanceLimits limits.Limits, connection connectors.Connection) (connectors.Upstream, error) {
	var c config
	if err := jsonapi.Decode(jsonapi.CoalesceObject(connection.Config), &c); err != nil {
		return nil, err
	}
	sender, err := NewSender(client, instanceLimits, connection, c.IdempotencyHeader)
	if err != nil {
		return nil, err
	}
	u := &upstream{Sender: sender}
	for i, text := range c.Allow {
		prefix, err := NormalizePrefix(text)
		if err != nil {
			return nil, apierror.InvalidField(fmt.Sprintf("allow.%d", i), err.Error())
		}
		u.allow = append(u.allow, prefix)
	}
	slices.Sort(u.allow)
	u.allow = slices.Compact(u.allow)
	return u, nil
}

func (u *upstream) GetDestination() string { return strings.Join(u.allow, " ") }

func (u *upstream) ListTools(context.Context, connectors.Credential) ([]jsontext.Value, error) {
	return []jsontext.Value{jsontext.Value(readTool), jsontext.Value(writeTool)}, nil
}

// FormatListing implements connectors.ListingFormatter. The write tool can overwrite and delete.
func (u *upstream) FormatListing(definition jsontext.Value) jsontext.Value {
	return connectors.OmitNonDestructiveHint(definition)
}

func (u *upstream) NormalizeArguments(tool string, raw jsontext.Value) (jsontext.Value, error) {
	args, err := u.parseArguments(tool, raw)
	if err == nil && args.isForm() {
		_, err = encodeForm(args.Body)
	}
	if err != nil {
		return nil, err
	}
	return json.Marshal(args, json.Deterministic(true), jsontext.AllowDuplicateNames(true)) // parseArguments has already rejected duplicate names
}

func (u *upstream) CheckDestination(raw jsontext.Value) error {
	return u.allow.checkURL(readURLArgument(raw))
}

// Call repeats all validation, because the connection may have changed since admission.
func (u *upstream) Call(ctx context.Context, call connectors.Call) (jsontext.Value, error) {
	args, err := u.parseArguments(call.Tool, call.Arguments)
	if err != nil {
		return nil, ToUnsentFailure(err)
	}
	if err := u.allow.checkURL(args.URL); err != nil {
		return nil, err
	}
	req := Request{Method: args.Method, URL: args.URL, Headers: args.Headers}
	if req.Body, req.ContentType, err = args.encodeBody(); err != nil {
		return nil, ToUnsentFailure(err)
	}
	return u.Send(ctx, call, req)
}
