package catalog

import (
	"encoding/base64"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"golang.org/x/net/http/httpguts"

	"toolgate/connectors"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/redact"
)

// Values of CredentialLocation.Placement.
const (
	placementHeader = "header"
	placementURL    = "url"
	placementEnv    = "env"

	placementDocumentURL = "document_url" // a query parameter of the request for an OpenAPI document only
)

const (
	basicPrefix = "Basic "
	// minBasicSecretBytes is the length below which a decoded password is not scrubbed, because it could be a common word.
	minBasicSecretBytes = 8
)

var (
	envNamePattern = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*$`)
	// protocolHeaders are set by connectors, so a credential in one would break the request.
	protocolHeaders = strings.Fields(`accept content-type mcp-method mcp-name mcp-protocol-version mcp-session-id`)
	bearerLocation  = CredentialLocation{Placement: placementHeader, Key: "Authorization", Prefix: "Bearer "}
)

// CredentialLocation specifies the header, query parameter or environment variable in which Prefix and a secret are sent.
type CredentialLocation struct {
	Placement string `json:"placement" validate:"oneof=header env url document_url"`
	Key       string `json:"key" validate:"name"`
	Prefix    string `json:"prefix" validate:"max=160"`
}

// CredentialRef declares a credential that a connection requires, with the organization's secret for it.
// SecretID may be empty if each member supplies their own secret.
type CredentialRef struct {
	Name     string          `json:"name" validate:"name"`
	SecretID ids.UUID        `json:"secretId"`
	Version  secrets.Version `json:"version"`
	// AllIdentities sends this secret with every grant, in addition to the grant's own credentials. It is set for a key extracted from the URL.
	AllIdentities bool `json:"allIdentities,omitzero"`
	CredentialLocation
}

// SecretRef binds a grant's secret to the credential named by ConfigPath.
type SecretRef struct {
	SecretID        ids.UUID        `json:"secretId" validate:"required"`
	ConfigPath      string          `json:"configPath" validate:"notblank,max=200"`
	VersionSelector secrets.Version `json:"versionSelector"`
	Required        bool            `json:"required,omitzero"` // accepted for script compatibility; every secret is required
	Label           string          `json:"label,omitzero" validate:"max=160"`
}

func (r CredentialRef) getSecretRef() secrets.Ref {
	return secrets.Ref{ID: r.SecretID, Version: r.Version}
}

func (r SecretRef) getSecretRef() secrets.Ref {
	return secrets.Ref{ID: r.SecretID, Version: r.VersionSelector}
}

// credentialBinding binds one credential of a grant to a secret. secret.ID is empty if the grant has no secret for it.
type credentialBinding struct {
	CredentialLocation
	name          string
	secret        secrets.Ref
	allIdentities bool // sent with every grant, so it does not identify an account
}

func (b credentialBinding) matchesPath(path string) bool {
	return path == b.name || path == "credentials."+b.name
}

// listSecretRefs returns the secrets in CredentialRefs, CredentialSecretRefs and the OAuth client settings.
func (f ConnectionFields) listSecretRefs() (secretRefs []secrets.Ref) {
	for _, ref := range f.CredentialRefs {
		secretRefs = append(secretRefs, ref.getSecretRef())
	}
	oauth, _ := f.parseOAuthSettings()
	secretRefs = append(secretRefs, secrets.Ref{ID: oauth.ClientSecretID}, secrets.Ref{ID: oauth.KeySecretID})
	secretRefs = slices.DeleteFunc(secretRefs, func(ref secrets.Ref) bool { return ref.ID == "" })
	return appendSecretRefs(secretRefs, f.CredentialSecretRefs)
}

func appendSecretRefs(secretRefs []secrets.Ref, refs []SecretRef) []secrets.Ref {
	for _, ref := range refs {
		secretRefs = append(secretRefs, ref.getSecretRef())
	}
	return secretRefs
}

// bindCredentials binds c's credentials to a grant's refs. An organization grant without refs inherits the connection's secrets.
// Any other grant gets only its own secrets and those with AllIdentities, so that no request combines two accounts' secrets.
func bindCredentials(c Connection, kind string, refs []SecretRef) ([]credentialBinding, error) {
	inheritsSecrets := kind == kindOrganization && len(refs) == 0
	if inheritsSecrets {
		refs = c.CredentialSecretRefs
	}
	bindings := make([]credentialBinding, len(c.CredentialRefs))
	for i, ref := range c.CredentialRefs {
		bindings[i] = credentialBinding{CredentialLocation: ref.CredentialLocation, name: ref.Name, allIdentities: ref.AllIdentities}
		if inheritsSecrets || ref.AllIdentities {
			bindings[i].secret = ref.getSecretRef()
		}
	}
	for i, ref := range refs {
		field := fmt.Sprintf("credentialSecretRefs.%d", i)
		if hasControlChars(ref.ConfigPath + ref.Label) {
			return nil, apierror.InvalidField(field, "must not contain control characters")
		}
		if index := slices.IndexFunc(bindings, func(b credentialBinding) bool { return b.matchesPath(ref.ConfigPath) }); index >= 0 {
			if bindings[index].secret.ID == "" {
				bindings[index].secret = ref.getSecretRef()
			}
			continue
		}
		location, ok := parseConfigPath(ref.ConfigPath)
		if !ok {
			return nil, apierror.InvalidField(field+".configPath", "must be the name of one of the connection's credentialRefs, oauth.access_token, credentials.authorization or env.<KEY>")
		}
		if problem := location.findProblem(c.Transport, bindings); problem != "" {
			return nil, apierror.InvalidField(field, problem)
		}
		bindings = append(bindings, credentialBinding{CredentialLocation: location, name: ref.ConfigPath, secret: ref.getSecretRef()})
	}
	return bindings, nil
}

func parseConfigPath(configPath string) (CredentialLocation, bool) {
	if key, ok := strings.CutPrefix(configPath, "env."); ok {
		return CredentialLocation{Placement: placementEnv, Key: key}, true
	}
	return bearerLocation, configPath == "oauth.access_token" || configPath == "credentials.authorization"
}

// findProblem returns the reason why transport cannot send a secret at this location along with others, or "".
func (l CredentialLocation) findProblem(transport string, others []credentialBinding) string {
	switch {
	case (l.Placement == placementEnv) != (transport == transportLocalMCP):
		return fmt.Sprintf("has the placement %s, which a %s connection cannot send", l.Placement, transport)
	case l.Placement == placementDocumentURL && transport != transportOpenAPI:
		return "has the placement document_url, which only an openapi connection can send"
	case hasControlChars(l.Key + l.Prefix):
		return "must not contain control characters"
	case l.Placement == placementEnv && !envNamePattern.MatchString(l.Key):
		return "must have a key of letters, digits and _"
	case l.Placement == placementHeader && !httpguts.ValidHeaderFieldName(l.Key):
		return "must have a key that is a header's name, with no space or colon"
	case l.Placement == placementHeader && (egress.IsReservedHeader(l.Key) || slices.Contains(protocolHeaders, egress.FoldHeader(l.Key))):
		return "names a header that cannot carry a credential"
	case slices.ContainsFunc(others, func(b credentialBinding) bool { return b.Placement == l.Placement && strings.EqualFold(b.Key, l.Key) }):
		return "has the same key as another credential"
	}
	return ""
}

func hasControlChars(text string) bool { return strings.ContainsFunc(text, unicode.IsControl) }

// findUnboundCredential returns the name of the first binding without a secret, or "".
func findUnboundCredential(bindings []credentialBinding) string {
	if index := slices.IndexFunc(bindings, func(b credentialBinding) bool { return b.secret.ID == "" }); index >= 0 {
		return bindings[index].name
	}
	return ""
}

func validateCredentialRefs(c Connection) error {
	bindings, err := bindCredentials(c, kindOrganization, nil)
	if err != nil {
		return err
	}
	for i, ref := range c.CredentialRefs {
		field := fmt.Sprintf("credentialRefs.%d", i)
		switch problem := ref.findProblem(c.Transport, bindings[:i]); {
		case problem != "":
			return apierror.InvalidField(field, problem)
		case hasControlChars(ref.Name):
			return apierror.InvalidField(field+".name", "must not contain control characters")
		case ref.AllIdentities && ref.SecretID == "":
			return apierror.InvalidField(field+".secretId", "is required with allIdentities")
		case bindings[i].secret.ID == "" && c.CredentialPolicy != policyPerUser:
			return apierror.InvalidField(field+".secretId", "is required unless credentialPolicy is per_user")
		}
	}
	return nil
}

// normalizeValue returns a stored secret as it is sent after the prefix. It runs on every use,
// so a value is treated alike whether it came from Connect, Reconnect, a rotation or a new secret.
func (l CredentialLocation) normalizeValue(value string) string {
	trimmed := strings.TrimSpace(value)
	if l.Placement == placementEnv && strings.Contains(trimmed, "\n") {
		return value // a multi-line value, such as an SSH key, may need its final newline
	}
	if scheme, token, hasScheme := strings.Cut(trimmed, " "); hasScheme && strings.EqualFold(scheme+" ", l.Prefix) {
		trimmed = strings.TrimSpace(token)
	}
	if l.Prefix == basicPrefix && strings.Contains(trimmed, ":") { // user:password; base64 has no colon
		return base64.StdEncoding.EncodeToString([]byte(trimmed))
	}
	return trimmed
}

// getValuesToScrub returns the strings to remove from an upstream's responses when value is sent.
// A plain setting that was stored as a secret has none, since removing a word such as "info" would corrupt results.
func (l CredentialLocation) getValuesToScrub(value string) []string {
	if l.Prefix == "" && redact.IsPlainSetting(l.Key, value) {
		return nil
	}
	if _, token, hasScheme := strings.Cut(value, " "); hasScheme && l.Prefix == "" && strings.EqualFold(l.Key, bearerLocation.Key) {
		return []string{value, token}
	}
	if decoded, err := base64.StdEncoding.DecodeString(value); err == nil && l.Prefix == basicPrefix {
		user, secret, _ := strings.Cut(string(decoded), ":")
		if len(secret) <= 1 { // many APIs take their key as the user name, with an empty password or X
			secret = user
		}
		if len(secret) >= minBasicSecretBytes {
			return []string{value, secret}
		}
	}
	return []string{value}
}

// validateEnvKeys rejects a binding whose key is not among the environment variables in which a runtime accepts secrets.
func validateEnvKeys(upstream connectors.Upstream, bindings []credentialBinding) error {
	runtime, ok := upstream.(connectors.Runtime)
	if !ok {
		return nil
	}
	keys := runtime.ListSecretKeys()
	if index := slices.IndexFunc(bindings, func(b credentialBinding) bool { return !slices.Contains(keys, b.Key) }); index >= 0 {
		return apierror.New(apierror.KindUnprocessable, "local_stdio_env_key_not_allowed",
			"A secret cannot be passed as %s: it must be one of the template's envKeys that config.env does not set %q", bindings[index].Key, keys)
	}
	return nil
}
