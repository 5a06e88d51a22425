package rules

import (
	"bytes"
	"context"
	"encoding/json/jsontext"
	"regexp"
	"strings"

	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// FindGroupUses returns the policies, profiles and gateways that depend on each of groups, by group ID. Disabled ones count too.
// It searches every string of a rule, so that it needs no change for a new key.
func FindGroupUses(ctx context.Context, q db.Querier, companyID ids.UUID, groups ...identity.Group) (map[ids.UUID][]identity.GroupUse, error) {
	objects, err := db.QueryAll[struct {
		identity.GroupUse
		Content []byte
	}](ctx, q, `
		SELECT 'policy' AS kind, id, name, json_build_array(selectors, conditions, config)::text AS content FROM policies
		WHERE company_id = $1 AND (policy_type <> 'trust_rule' OR `+ActiveTrustRuleSQL+`)
		UNION ALL SELECT 'profile', id, name, json_build_array(
			ARRAY(SELECT target_id FROM profile_bindings WHERE company_id = $1 AND profile_id = p.id AND target_type = 'group'),
			ARRAY(SELECT conditions FROM profile_entries WHERE company_id = $1 AND profile_id = p.id AND conditions IS NOT NULL))::text
		FROM profiles p WHERE company_id = $1
		UNION ALL SELECT 'gateway', id, name, auth_config::text FROM gateways WHERE company_id = $1 AND status <> 'archived'
		ORDER BY kind, name`, companyID)
	uses := map[ids.UUID][]identity.GroupUse{}
	for _, object := range objects {
		references := parseGroupReferences(object.Content)
		for _, group := range groups {
			object.ByName = references.names[group.Name] || references.readsAllNames && group.MemberCount > 0
			if object.ByName || references.ids[group.ID] {
				uses[group.ID] = append(uses[group.ID], object.GroupUse)
			}
		}
	}
	return uses, err
}

// groupReferences are the possible references to groups in one rule.
type groupReferences struct {
	ids           map[ids.UUID]bool
	names         map[string]bool // the strings that an expression tests for membership in caller.groups
	readsAllNames bool            // an expression uses caller.groups in another way, so any group can affect its result
}

var (
	// groupNameTestPattern matches `"name" in caller.groups`, if the literal is the whole left operand.
	groupNameTestPattern = regexp.MustCompile(`(?:^|[(&|?:,])\s*(?:"([^"\\]*)"|'([^'\\]*)')\s+in\s+caller\.groups\b`)
	groupsFieldPattern   = regexp.MustCompile(`\bgroups\b`)
)

func parseGroupReferences(content jsontext.Value) groupReferences {
	references := groupReferences{ids: map[ids.UUID]bool{}, names: map[string]bool{}}
	decoder := jsontext.NewDecoder(bytes.NewReader(content))
	for token, err := decoder.ReadToken(); err == nil; token, err = decoder.ReadToken() {
		text := token.String()
		if id, err := ids.Parse(text); err == nil {
			references.ids[id] = true
		} else if strings.Contains(text, "caller") {
			for _, match := range groupNameTestPattern.FindAllStringSubmatch(text, -1) {
				references.names[match[1]+match[2]] = true
			}
			references.readsAllNames = references.readsAllNames || groupsFieldPattern.MatchString(groupNameTestPattern.ReplaceAllString(text, " "))
		}
	}
	return references
}
