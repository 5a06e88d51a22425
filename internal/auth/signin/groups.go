package signin

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/coreos/go-oidc/v3/oidc"
	"github.com/jackc/pgx/v5"

	"toolgate/internal/auth/identity"
	"toolgate/internal/auth/issuer"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
)

// DefaultGroupsClaim is the default of Provider.GroupsClaim.
const DefaultGroupsClaim = "groups"

const maxNameLength = 160

var errGroupsUnknown = apierror.New(apierror.KindForbidden, "sso_groups_unknown",
	"The provider did not send a usable list of your groups, and your access depends on them. "+
		"For Microsoft Entra ID, the operator must limit the groups claim to the groups assigned to the application")

// getGroupsClaim returns the claim that lists a user's groups, or "" if there is none. At a multi-tenant issuer, anyone can create a group.
func (p Provider) getGroupsClaim() string {
	if p.GroupsClaim == "none" || multiTenantIssuerPattern.MatchString(p.Issuer) {
		return ""
	}
	return p.GroupsClaim
}

// listOptionalScopes returns the scopes for a user's name and groups that provider advertises.
func listOptionalScopes(provider *oidc.Provider) []string {
	var metadata struct {
		Scopes []string `json:"scopes_supported"`
	}
	_ = provider.Claims(&metadata) // on error, no optional scope is requested
	return slices.DeleteFunc([]string{"profile", "groups"}, func(scope string) bool { return !slices.Contains(metadata.Scopes, scope) })
}

// claimedGroups is the content of the groups claim. The zero value is an absent claim, which providers send for a user without groups.
type claimedGroups struct {
	values    []string
	isPresent bool
	isUnknown bool // the user may have groups that values lacks
}

// parseGroupsClaim reads the claim name, which is a list of strings or one string. It returns the zero value if name is empty.
func parseGroupsClaim(claims issuer.Claims, name string) claimedGroups {
	raw, groups := claims.Extra[name], claimedGroups{isPresent: true}
	switch {
	case name == "":
		return claimedGroups{}
	case raw == nil:
		var distributed map[string]jsontext.Value // Entra ID's marker for a user with too many groups
		_ = json.Unmarshal(claims.Extra["_claim_names"], &distributed)
		isOverage := distributed[name] != nil || name == DefaultGroupsClaim && claims.IsTrue("hasgroups")
		return claimedGroups{isPresent: isOverage, isUnknown: isOverage}
	case raw.Kind() == '"':
		groups.values = []string{claims.GetString(name)}
	case json.Unmarshal(raw, &groups.values) != nil:
		return claimedGroups{isPresent: true, isUnknown: true}
	}
	groups.values = slices.DeleteFunc(groups.values, func(value string) bool { return !isStorable(value) })
	return groups
}

func isStorable(text string) bool {
	return strings.TrimSpace(text) != "" && !strings.Contains(text, "\x00")
}

// readGroups returns the groups in idToken or, if it has no groups claim, those in the UserInfo response. getUserInfo may be nil.
func (s *Service) readGroups(idToken issuer.Claims, getUserInfo func() (issuer.Claims, error)) claimedGroups {
	name := s.Provider.getGroupsClaim()
	groups := parseGroupsClaim(idToken, name)
	if groups.isPresent || name == "" || getUserInfo == nil {
		return groups
	}
	userInfo, err := getUserInfo()
	if err != nil || userInfo.Subject != idToken.Subject {
		return claimedGroups{isUnknown: true}
	}
	return parseGroupsClaim(userInfo, name)
}

func (c userClaims) toClaimedUser(id ids.UUID) identity.ClaimedUser {
	user := identity.ClaimedUser{ID: id, Name: c.Name, Email: c.Email, GroupValues: c.Groups.values}
	if !isStorable(user.Name) || utf8.RuneCountInString(user.Name) > maxNameLength {
		user.Name = c.Email
	}
	return user
}

// resolveUser is findOrLinkUser, except that it creates the account of a new user whose group a gateway allows.
// It rejects a user whose groups are unknown if a rule depends on them, because the user could be in a blocked group.
func (s *Service) resolveUser(ctx context.Context, tx pgx.Tx, claims userClaims, signedInUserID ids.UUID) (ids.UUID, error) {
	userID, err := s.findOrLinkUser(ctx, tx, claims, signedInUserID)
	if errors.Is(err, errNotInvited) && signedInUserID == "" {
		return s.createUser(ctx, tx, claims)
	}
	if err != nil || !claims.Groups.isUnknown {
		return userID, err
	}
	dependsOnClaims, err := s.Groups.DependsOnClaims(ctx, tx, userID)
	if err == nil && dependsOnClaims {
		err = errGroupsUnknown
	}
	return userID, err
}

func (s *Service) createUser(ctx context.Context, tx pgx.Tx, claims userClaims) (ids.UUID, error) {
	companyIDs, err := identity.ListJoinableCompanies(ctx, tx, claims.toClaimedUser(""))
	switch {
	case err != nil:
		return "", err
	case claims.Groups.isUnknown && claims.Groups.isPresent:
		return "", errGroupsUnknown
	case len(companyIDs) == 0:
		return "", errNotInvited
	}
	userID, err := identity.CreateClaimedUser(ctx, tx, claims.toClaimedUser(""))
	if err == nil {
		_, err = tx.Exec(ctx, insertSSOAccountSQL, s.Provider.Issuer, claims.Subject, userID)
	}
	return userID, err
}
