package catalog

// ListCredentialNames returns the names of the secrets that each of the connection's identities must supply.
func (c Connection) ListCredentialNames() (names []string) {
	for _, ref := range c.CredentialRefs {
		if !ref.AllIdentities {
			names = append(names, ref.Name)
		}
	}
	if names == nil {
		for _, ref := range c.CredentialSecretRefs {
			names = append(names, ref.ConfigPath)
		}
	}
	return names
}

// AcceptsPersonalGrants reports whether a call for a user can run as that user's own account.
func (c Connection) AcceptsPersonalGrants() bool { return c.CredentialPolicy != policyShared }
