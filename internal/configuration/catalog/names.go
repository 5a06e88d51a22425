package catalog

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"regexp"
	"strings"

	"toolgate/connectors"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

const (
	maxExposedNameLength = 64 // the limit of model APIs
	maxDerivedKeyLength  = 40
	truncatedKeyLength   = 24 // in a name that exceeds the limit, so that part of the tool name remains
	waitToolName         = "toolgate_wait"
)

var (
	invalidKeyChars         = regexp.MustCompile(`[^a-z0-9]+`)
	invalidExposedNameChars = regexp.MustCompile(`[^A-Za-z0-9_-]`)
)

func deriveKey(name string) string {
	slug := strings.TrimLeft(invalidKeyChars.ReplaceAllString(strings.ToLower(name), "-"), "-")
	return cmp.Or(strings.TrimRight(truncate(slug, maxDerivedKeyLength), "-"), "app")
}

func truncate(ascii string, length int) string { return ascii[:min(len(ascii), length)] }

// findUnusedKey returns base, with the lowest numeric suffix needed to differ from all application and connection keys.
func findUnusedKey(ctx context.Context, q db.Querier, companyID ids.UUID, base string) (string, error) {
	return db.FindUnusedName(ctx, q, companyID, base, "-", `
		SELECT application_key FROM applications WHERE company_id = $1 UNION ALL SELECT key FROM connections WHERE company_id = $1`)
}

func requireUnusedKey(ctx context.Context, q db.Querier, companyID ids.UUID, key string) error {
	if key == "" || strings.Contains(key, ".") {
		return apierror.InvalidField("applicationKey", "must not be empty or contain a dot, which ends the key in a scope")
	}
	unusedKey, err := findUnusedKey(ctx, q, companyID, key)
	if err == nil && unusedKey != key {
		return apierror.NameConflict("The key %s belongs to another application or connection", key)
	}
	return err
}

// nameSet is a set of allocated exposed names.
type nameSet map[string]bool

// allocateName adds a valid exposed name for tool to the set and returns it. A name that is too long or already
// allocated gets a hash suffix. An empty key produces a name without a prefix.
func (names nameSet) allocateName(key, tool string) string {
	return names.allocatePrefixedName("", key, tool)
}

// allocatePrefixedName is allocateName for a name that is stored after kindPrefix.
func (names nameSet) allocatePrefixedName(kindPrefix, key, tool string) string {
	formatName := func(key string) string {
		if key != "" {
			key += "__"
		}
		return invalidExposedNameChars.ReplaceAllString(key+tool, "_")
	}
	name := formatName(key)
	for attempt := 0; len(name) > maxExposedNameLength || names[kindPrefix+name]; attempt++ {
		sum := sha256.Sum256(fmt.Appendf(nil, "%s.%s.%d", key, tool, attempt))
		suffix := fmt.Sprintf("_%x", sum[:4])
		name = truncate(formatName(truncate(key, truncatedKeyLength)), maxExposedNameLength-len(suffix)) + suffix
	}
	names[kindPrefix+name] = true
	return kindPrefix + name
}

// assignExposedNames sets GatewayName and BareName on newEntries. Names that need no escaping are allocated first.
func assignExposedNames(ctx context.Context, q db.Querier, c Connection, newEntries []*entryRow) error {
	rows, err := db.QueryAll[struct {
		ConnectionID          ids.UUID
		GatewayName, BareName string
	}](ctx, q, `SELECT connection_id, gateway_name, bare_name FROM catalog_entries WHERE company_id = $1`, c.CompanyID)
	gatewayNames, bareNames := nameSet{}, nameSet{waitToolName: true}
	for _, row := range rows {
		gatewayNames[row.GatewayName] = true
		if row.ConnectionID == c.ID {
			bareNames[row.BareName] = true
		}
	}
	for _, e := range newEntries {
		if e.Kind != connectors.ToolEntry {
			e.GatewayName, e.BareName = allocateNonToolNames(e, c.Key, gatewayNames, bareNames)
		}
	}
	for _, needsEscaping := range []bool{false, true} {
		for _, e := range newEntries {
			if e.Kind == connectors.ToolEntry && invalidExposedNameChars.MatchString(e.Name) == needsEscaping {
				e.GatewayName, e.BareName = gatewayNames.allocateName(c.Key, e.Name), bareNames.allocateName("", e.Name)
			}
		}
	}
	return err
}
