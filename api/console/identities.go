package console

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"

	"toolgate/api/route"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/oauthclient"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/management/reporting"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
)

type identityHandler struct {
	catalog   catalog.Services
	oauth     *oauthclient.Service
	secrets   *secrets.Service
	reporting *reporting.Service
}

func (h identityHandler) listEndpoints() []endpoint {
	const grantPath = appPath + "/identities/{grantId}"
	return []endpoint{
		newAppTab(h.catalog, "/identities", "app-identities", func(*requestContext, appView) (any, error) { return nil, nil }),
		newPost(appPath+"/identities", h.addIdentity),
		newPage("/my-accounts", newResultRenderer("my-accounts", "My accounts", h.reporting.ListOwnAccounts)),
		newPost("/my-accounts/{connectionId}", h.addOwnAccount),
		newActionFunc(appPath+"/authorize", h.oauth.Start, func(rc *requestContext, out oauthclient.StartedAuthorization) error {
			return rc.redirect(out.AuthorizationURL, "")
		}),
		newAction(grantPath+"/revoke", h.catalog.Grants.Revoke, "Identity revoked"),
		newAction(grantPath+"/audience", h.catalog.Grants.SetAudience, "Audience saved"),
		newAction(grantPath+"/delegations", h.catalog.Grants.CreateDelegation, "Identity delegated"),
		newAction(grantPath+"/delegations/{delegationId}/end", h.catalog.Grants.DeleteDelegation, "Delegation ended"),
	}
}

// ListReconnectCredentials returns the names of all the default identity's secrets, including those with allIdentities.
func (view appView) ListReconnectCredentials() []string {
	names := view.ListCredentialNames()
	for _, ref := range view.CredentialRefs {
		if ref.AllIdentities {
			names = append(names, ref.Name)
		}
	}
	return names
}

func (h identityHandler) addIdentity(rc *requestContext) error {
	found, err := callService(rc, h.catalog.Connections.Get, rc.getPathID("connectionId"))
	if err != nil {
		return err
	}
	return h.addGrantWithSecrets(rc, found.Name, found.ListCredentialNames())
}

func (h identityHandler) addOwnAccount(rc *requestContext) error {
	list, err := callService(rc, h.reporting.ListOwnAccounts, jsonapi.None{})
	if err != nil {
		return err
	}
	for _, account := range list.Accounts {
		if account.ConnectionID == rc.getPathID("connectionId").ID {
			return h.addGrantWithSecrets(rc, account.ConnectionName, account.CredentialNames)
		}
	}
	return apierror.NotFound("Connection")
}

// addGrantWithSecrets stores the submitted value of each of credentialNames as a secret and adds a grant. If that fails, it deletes the new secrets.
func (h identityHandler) addGrantWithSecrets(rc *requestContext, connectionName string, credentialNames []string) error {
	var refs []catalog.SecretRef
	_, err := submitForm(rc, h.catalog.Grants.Add, func(_ *requestContext, form formFields) error {
		for _, name := range credentialNames {
			var in secrets.NewSecret
			in.SetDefaults()
			in.Name = fmt.Sprintf("%.80s %.60s %s", connectionName, name, strings.ToLower(rand.Text()[:6]))
			in.Value.Value = rc.getFormValue("_secret/" + name)
			secret, err := callService(rc, h.secrets.Create, in)
			if err != nil {
				return err
			}
			refs = append(refs, catalog.SecretRef{SecretID: secret.ID, ConfigPath: name})
		}
		form["credentialSecretRefs"] = refs
		return nil
	})
	if err == nil {
		return rc.redirect("", "Identity added")
	}
	for _, ref := range refs {
		// If the deletion fails, the secret remains visible on the Secrets page.
		_, _ = route.Call(context.WithoutCancel(rc.Context()), rc.renderer.API, rc.Actor, h.secrets.Delete, jsonapi.ByID{ID: ref.SecretID})
	}
	return err
}
