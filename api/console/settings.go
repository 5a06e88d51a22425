package console

import (
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/jsonapi"
)

type settingsHandler struct {
	companies     *identity.Companies
	authenticator *identity.Authenticator
}

func (h settingsHandler) listEndpoints() []endpoint {
	return []endpoint{
		newPage("/settings", func(rc *requestContext) error { return rc.renderPage("settings", "Company settings", nil) }),
		newAction("/settings", h.companies.UpdateCompany, "Company saved"),
		newActionFunc("/settings/companies", h.companies.CreateCompany, func(rc *requestContext, out identity.Company) error {
			return rc.redirect("/?company="+string(out.ID), "Company created")
		}),
		newPage("/account", h.showAccount),
		newActionFunc("/account/keys", h.authenticator.CreateBoardKey, func(rc *requestContext, out identity.MintedKey) error {
			return rc.renderSecret("Key created", "The key has all of your permissions. Copy it now: it is not shown again.", out.Token)
		}),
		newAction("/account/keys/{keyId}/revoke", h.authenticator.RevokeBoardKey, "Key revoked"),
	}
}

type accountPage struct {
	Account accountView
	Keys    []identity.Key
}

func (h settingsHandler) showAccount(rc *requestContext) (err error) {
	var page accountPage
	if page.Account, err = rc.loadAccount(); err != nil {
		return err
	}
	if page.Keys, err = callService(rc, h.authenticator.ListBoardKeys, jsonapi.None{}); err != nil {
		return err
	}
	return rc.renderPage("account", "Account", page)
}
