package openapi

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"regexp"
	"slices"
	"strings"

	"toolgate/connectors"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
)

// securityScheme is an entry of securitySchemes, or of Swagger's securityDefinitions.
type securityScheme struct {
	Key, Type, In, Name, Scheme, Description string
	members                                  object
}

// listSecuritySchemes returns the document's schemes, sorted by key.
func (d *document) listSecuritySchemes() (schemes []securityScheme) {
	resolveMembers := func(raw jsontext.Value) object {
		if getRef(raw) != "" && d.allowNewFeature() {
			return d.resolveMembers(raw)
		}
		return decodeMembers(raw)
	}
	definitions := d.lookupRef("#/components/securitySchemes")
	if d.isSwagger {
		definitions = d.lookupRef("#/securityDefinitions")
	}
	byKey := resolveMembers(definitions)
	for _, key := range listSortedKeys(byKey) {
		members := resolveMembers(byKey[key])
		getField := func(name string) string { return jsonapi.GetString(members[name]) }
		schemes = append(schemes, securityScheme{key, getField("type"), getField("in"), getField("name"), getField("scheme"), getField("description"), members})
	}
	return schemes
}

// KeyLocation is where a security scheme expects a credential: after Prefix, in the header or query parameter Name.
type KeyLocation struct {
	IsQuery      bool
	Name, Prefix string
}

// The locations of the HTTP authentication schemes.
var (
	BearerLocation = KeyLocation{Name: "Authorization", Prefix: "Bearer "}
	BasicLocation  = KeyLocation{Name: "Authorization", Prefix: "Basic "}
)

var bearerPattern = regexp.MustCompile(`(?i)bearer|jwt`)

// getLocation returns the zero value for a scheme that does not send a fixed secret, such as mutual TLS or HTTP Digest.
func (s securityScheme) getLocation() KeyLocation {
	switch kind := strings.ToLower(s.Type + " " + s.Scheme); {
	case s.Type == "oauth2", s.Type == "openIdConnect", kind == "http bearer":
		return BearerLocation
	case s.Type == "basic", kind == "http basic":
		return BasicLocation
	case kind == "http token":
		return KeyLocation{Name: "Authorization", Prefix: "Token "}
	case s.Type != "apiKey" || s.Name == "":
		return KeyLocation{}
	case s.In == "cookie":
		return KeyLocation{Name: "Cookie", Prefix: s.Name + "="}
	case s.In == "header" && strings.EqualFold(s.Name, "Authorization") && bearerPattern.MatchString(s.Key+s.Description):
		return BearerLocation // Swagger 2.0 has no other notation for a bearer token
	}
	return KeyLocation{IsQuery: s.In == "query", Name: s.Name}
}

// ListKeyLocations returns the credential locations that the document of a connection's config declares, ordered by the number of
// operations that accept them. A bearer token is first among equals. An error is an *apierror.Error or a *connectors.Failure.
func ListKeyLocations(ctx context.Context, client *egress.Client, instanceLimits limits.Limits, config jsontext.Value, credential connectors.Credential) (locations []KeyLocation, _ error) {
	u, err := openUpstream(client, instanceLimits, connectors.Connection{Config: config})
	if err != nil {
		return nil, err
	}
	err = u.readDocument(ctx, credential, func(doc *document) error {
		uses, ranks := doc.collectSchemeUses(), map[KeyLocation]int{BearerLocation: 1}
		for _, scheme := range doc.listSecuritySchemes() {
			if location := scheme.getLocation(); location != (KeyLocation{}) {
				ranks[location] += 2 * uses[scheme.Key].operationCount
				locations = append(locations, location)
			}
		}
		slices.SortStableFunc(locations, func(a, b KeyLocation) int { return cmp.Compare(ranks[b], ranks[a]) })
		return nil
	})
	return locations, err
}

// schemeUse summarizes the security requirements that name a scheme.
type schemeUse struct {
	operationCount int
	scopes         []string // of each operation's first such requirement, because the others are alternatives
}

// collectSchemeUses returns the use of each scheme, by its key.
func (d *document) collectSchemeUses() map[string]schemeUse {
	uses, inheritingCount := map[string]schemeUse{}, 0
	addRequirements := func(requirements jsontext.Value, operationCount int) {
		isCounted := map[string]bool{}
		for _, requirement := range decodeItems(requirements) {
			for key, scopes := range decodeMembers(requirement) {
				if !isCounted[key] && operationCount > 0 {
					uses[key], isCounted[key] = schemeUse{uses[key].operationCount + operationCount, append(uses[key].scopes, listScalars(scopes)...)}, true
				}
			}
		}
	}
	paths := d.resolveMembers(d.lookupRef("#/paths"))
	for _, path := range listSortedKeys(paths) {
		item := d.resolveMembers(paths[path])
		for _, method := range operationMethods {
			if op := d.resolveMembers(item[method]); op["security"] != nil {
				addRequirements(op["security"], 1)
			} else if op != nil {
				inheritingCount++
			}
		}
	}
	addRequirements(d.lookupRef("#/security"), inheritingCount)
	return uses
}
