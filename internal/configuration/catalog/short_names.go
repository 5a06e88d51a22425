package catalog

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"strings"
)

// ShortNames maps the exposed tool names that exceed a gateway's limit to shorter ones, and back.
type ShortNames struct{ byLongName, byShortName map[string]string }

// Shorten returns the name under which a gateway lists name, which is a GatewayName or a BareName.
func (n *ShortNames) Shorten(name string) string { return cmp.Or(n.byLongName[name], name) }

// Expand is the inverse of Shorten. It returns any other name unchanged.
func (n *ShortNames) Expand(name string) string { return cmp.Or(n.byShortName[name], name) }

// GetShortNames returns the names for the limit maxLength. They are computed on first use, and never equal a tool's GatewayName.
func (c *Catalog) GetShortNames(maxLength int) *ShortNames {
	if names, isCached := c.shortNames.Load(maxLength); isCached {
		return names.(*ShortNames)
	}
	names := &ShortNames{byLongName: map[string]string{}, byShortName: map[string]string{}}
	addName := func(name string) {
		for attempt := 0; len(name) > maxLength && names.byLongName[name] == ""; attempt++ {
			if short := shortenName(name, maxLength, attempt); c.byGatewayName[short] == nil && names.byShortName[short] == "" {
				names.byLongName[name], names.byShortName[short] = short, name
			}
		}
	}
	for _, t := range c.Tools {
		addName(t.GatewayName)
	}
	for _, t := range c.Tools { // last, because an upstream can choose a BareName that collides with another connection's name
		addName(t.BareName)
	}
	c.shortNames.Store(maxLength, names)
	return names
}

// shortenName truncates name and appends a hash. The connection's prefix gets at most half of the remaining length.
func shortenName(name string, maxLength, attempt int) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%s.%d", name, attempt))
	suffix := fmt.Sprintf("_%x", sum[:4])
	textLength := maxLength - len(suffix)
	if prefix, tool, hasPrefix := strings.Cut(name, "__"); hasPrefix {
		name = truncate(prefix, textLength/2) + "__" + tool
	}
	return truncate(name, textLength) + suffix
}
