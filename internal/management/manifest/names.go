package manifest

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"uuid"

	"toolgate/internal/configuration/catalog"
	"toolgate/internal/platform/ids"
)

// The API refers to objects by ID, as in agentIds or ownerUserId. The file uses names, under the same keys without "Id":
// agents, ownerUser. References are detected by key alone, so fields that are added to the services later need no change here.
var (
	referenceKeyPattern = regexp.MustCompile(`^(?:(agent|user|group|secret|application|connection|catalogEntry|profile|gateway)|` +
		`\w*[a-z](Agent|User|Group|Secret|Application|Connection|CatalogEntry|Profile|Gateway))(Id)?(s)?$`)
	// typedReferenceKeys have their kind in a sibling field, such as targetType for target.
	typedReferenceKeys = []string{"target", "contextScope"}
	// freeFormKeys contain user-defined keys, which are never references.
	freeFormKeys = []string{"arguments", "args", "metadata", "authorizeParameters", "tools"}
)

const toolKind = "catalogEntry"

// parseReferenceKey returns the kind of object that key refers to, and the forms of key in the API and in the file.
// If key is not a reference, both forms equal key.
func parseReferenceKey(key string, parent *node) (kind, apiKey, fileKey string) {
	if base := strings.TrimSuffix(key, "Id"); slices.Contains(typedReferenceKeys, base) {
		return parent.getString(base + "Type"), base + "Id", base
	}
	if key == "valueRef" || key == "valueSecret" { // in a gateway's static header
		return "secret", "valueRef", "valueSecret"
	}
	match := referenceKeyPattern.FindStringSubmatch(strings.Replace(key, "catalogEntries", "catalogEntrys", 1))
	if match == nil {
		return "", key, key
	}
	kind, plural := match[1]+match[2], match[4]
	base := strings.TrimSuffix(match[0], match[3]+plural)
	return strings.ToLower(kind[:1]) + kind[1:], base + "Id" + plural, strings.Replace(base+plural, "catalogEntrys", "catalogEntries", 1)
}

func toFileKey(apiKey string) string {
	if apiKey == "profileKey" || apiKey == "applicationKey" {
		return "key"
	}
	_, _, fileKey := parseReferenceKey(apiKey, nil)
	return fileKey
}

// walkReferences calls visit for each field under n that refers to objects. values is the field itself, or its items if it is a list.
func walkReferences(n *node, skipKeys []string, visit func(kind, apiKey, fileKey string, field *node, values []*node)) {
	for _, child := range n.children {
		if oauth := child.get("oauth"); oauth != nil && slices.Contains(skipKeys, child.key) {
			walkReferences(oauth, nil, visit) // the only part of a connection's config that refers to secrets
		}
		if slices.Contains(freeFormKeys, child.key) || slices.Contains(skipKeys, child.key) {
			continue
		}
		values := []*node{child}
		if child.kind == '[' {
			values = child.children
		}
		kind, apiKey, fileKey := parseReferenceKey(child.key, n)
		if apiKey != fileKey && !slices.ContainsFunc(values, func(v *node) bool { return v.kind != '"' && v.kind != '0' }) {
			visit(kind, apiKey, fileKey, child, values)
		} else {
			walkReferences(child, nil, visit)
		}
	}
}

// objectKey identifies an object in the file.
type objectKey struct{ kind, name string }

func (k objectKey) String() string { return fmt.Sprintf("%s %q", k.kind, k.name) }

// nameIndex maps between the names and the IDs of a company's objects.
type nameIndex struct {
	byName           map[objectKey]ids.UUID // "" for an ambiguous name
	byID             map[ids.UUID]objectKey
	connectionByTool map[ids.UUID]ids.UUID
	referenceLines   map[ids.UUID]int   // line of the latest reference to each object; 0 in an export
	unresolvedIDs    map[objectKey]bool // references that an export could not convert to names
}

func newNameIndex() *nameIndex {
	return &nameIndex{
		byName: map[objectKey]ids.UUID{}, byID: map[ids.UUID]objectKey{}, connectionByTool: map[ids.UUID]ids.UUID{},
		referenceLines: map[ids.UUID]int{}, unresolvedIDs: map[objectKey]bool{},
	}
}

func (x *nameIndex) add(kind, name string, id ids.UUID) {
	key := objectKey{kind, name}
	x.byID[id] = key
	if existingID, exists := x.byName[key]; exists && existingID != id {
		id = ""
	}
	x.byName[key] = id
}

func (x *nameIndex) addTool(c catalog.Connection, name string, id ids.UUID) {
	x.add(toolKind, c.Key+"."+name, id)
	x.connectionByTool[id] = c.ID
}

// recordReference records a reference to id. A reference to a tool also counts as a reference to its connection.
func (x *nameIndex) recordReference(id ids.UUID, line int) {
	x.referenceLines[id] = line
	if connectionID := x.connectionByTool[id]; connectionID != "" {
		x.referenceLines[connectionID] = line
	}
}

func (x *nameIndex) isReferenced(id ids.UUID) bool {
	_, exists := x.referenceLines[id]
	return exists
}

// resolve returns the ID for name, and records the reference. name may also be an ID, which the services validate later.
func (x *nameIndex) resolve(kind, name string, line int) (ids.UUID, error) {
	id, exists := x.byName[objectKey{kind, name}]
	if !exists {
		id, _ = ids.Parse(name)
	}
	if !exists && id == "" && kind == "secret" {
		id = x.findRenamedSecret(name)
	}
	switch {
	case id != "":
		x.recordReference(id, line)
		return id, nil
	case exists:
		return "", newLineError(line, "more than one %s is named %q: rename one, or use its ID", kind, name)
	case kind == "secret": // the message omits name, because the user may have written the secret's value there
		return "", newLineError(line, "there is no secret by this name; store it with 'toolgate secrets set NAME', and use only that name here")
	}
	return "", newLineError(line, "there is no %s %q%s", strings.Replace(kind, toolKind, "tool", 1), name, notFoundHints[kind])
}

// findRenamedSecret resolves an outdated generated name. Such a name ends in the last characters of the secret's ID,
// which do not change when the secret is renamed with its connection. It returns "" if no secret matches.
func (x *nameIndex) findRenamedSecret(name string) ids.UUID {
	for id, key := range x.byID {
		if suffix := " " + string(id[len(id)-6:]); key.kind == "secret" && strings.HasSuffix(key.name, suffix) && strings.HasSuffix(name, suffix) {
			return id
		}
	}
	return ""
}

var notFoundHints = map[string]string{
	"agent":       "; add it under agents",
	"group":       "; add it under groups",
	"application": "; list an application that several connections share under applications",
	"user":        "; refer to a user by the member's email address, and add a new one under members",
	toolKind:      "; refer to a tool as <connection key>.<name>",
}

// isNamedKind returns false for kinds such as project and issue, whose IDs belong to the caller's system.
func isNamedKind(kind string) bool { return referenceKeyPattern.MatchString(kind) }

// resolveName is nameIndex.resolve, except that it first declares an unknown tool of a connection that has not been discovered yet.
func (s *session) resolveName(ctx context.Context, kind, name string, line int) (ids.UUID, error) {
	key, tool, _ := strings.Cut(name, ".")
	if c, exists := s.connections[key]; kind == toolKind && exists && c.LastCatalogRefreshAt == nil && s.names.byName[objectKey{kind, name}] == "" {
		if err := declareTool(ctx, s, c, tool, catalog.ToolSettings{}); err != nil {
			return "", annotateWithLine(&node{line: line}, err)
		}
	}
	return s.names.resolve(kind, name, line)
}

// replaceNamesWithIDs converts the references in n from the file's format to the API's. It returns the first resolution error.
func (s *session) replaceNamesWithIDs(ctx context.Context, n *node, skipKeys []string) (firstErr error) {
	walkReferences(n, skipKeys, func(kind, apiKey, _ string, field *node, values []*node) {
		for _, value := range values {
			if field.key == apiKey {
				s.names.recordReference(ids.UUID(value.text), value.line)
			} else if isNamedKind(kind) {
				id, err := s.resolveName(ctx, kind, value.text, value.line)
				value.kind, value.text, firstErr = '"', string(id), cmp.Or(firstErr, err)
			}
		}
		field.key = apiKey
	})
	return firstErr
}

// replaceIDsWithNames converts the references in n from the API's format to the file's.
func (x *nameIndex) replaceIDsWithNames(n *node, skipKeys []string) {
	walkReferences(n, skipKeys, func(kind, apiKey, fileKey string, field *node, values []*node) {
		isNotUUID := func(value *node) bool {
			_, err := uuid.Parse(value.text)
			return err != nil
		}
		if field.key != apiKey || slices.ContainsFunc(values, isNotUUID) {
			return
		}
		field.key = fileKey
		for _, value := range values {
			id := ids.UUID(strings.ToLower(value.text))
			x.recordReference(id, 0)
			if key, exists := x.byID[id]; exists && x.byName[key] == id {
				value.text = key.name
			} else if isNamedKind(kind) {
				x.unresolvedIDs[objectKey{kind, value.text}] = true
			}
		}
	})
}
