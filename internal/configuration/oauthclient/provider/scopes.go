package provider

import (
	"path"
	"slices"
)

const offlineAccess = "offline_access"

// openIDScopes name no API, so they can accompany any other scope.
var openIDScopes = []string{"openid", "profile", "email", offlineAccess}

// MergeScopes returns the sorted union of lists.
func MergeScopes(lists ...[]string) []string {
	all := slices.Concat(lists...)
	slices.Sort(all)
	return slices.Compact(all)
}

// SetScopes replaces t.Scopes, and adds offline_access if the server requires it for a refresh token.
// An empty list stays empty, because any scope would replace the server's default scopes.
func (t *Target) SetScopes(scopes []string) {
	if t.Scopes = scopes; t.requestsOfflineAccess && len(scopes) > 0 {
		t.Scopes = MergeScopes(scopes, []string{offlineAccess})
	}
}

// ExtendScopes adds extra to t.Scopes, with the scopes of the grant's previous authorization. It repeats previouslyRequested
// instead of granted, because a server may grant scopes that it does not accept in the same request.
func (t *Target) ExtendScopes(extra, previouslyRequested, granted []string) {
	if len(previouslyRequested) == 0 {
		previouslyRequested = granted // the server's default scopes
	}
	scopes := MergeScopes(t.Scopes, extra, previouslyRequested)
	exclusiveScope := t.Server.getVendorDefaults().exclusiveScope
	isExclusive := func(scope string) bool { return path.Base(scope) == exclusiveScope }
	isIndividual := func(scope string) bool { return !isExclusive(scope) && !slices.Contains(openIDScopes, scope) }
	if slices.ContainsFunc(scopes, isExclusive) && slices.ContainsFunc(scopes, isIndividual) {
		scopes = slices.DeleteFunc(MergeScopes(scopes, granted), isExclusive)
	}
	t.SetScopes(scopes)
}
