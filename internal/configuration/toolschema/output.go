package toolschema

import (
	"regexp"
	"slices"
	"strings"
)

// The TypeScript SDKs compile every outputSchema with Ajv. This file detects the schemas for which that fails.
var (
	supportedDialectPattern = regexp.MustCompile(`^https?://json-schema\.org/(draft/2020-12|draft/2019-09|draft-0[67])/schema#?$`)
	// unportableKeywords fail in Ajv, depend on the dialect, or can conflict with the schemas of other tools.
	unportableKeywords = []string{"id", "$async", "$dynamicRef", "$recursiveRef", "$recursiveAnchor",
		"formatMinimum", "formatMaximum", "formatExclusiveMinimum", "formatExclusiveMaximum"}
	identifierKeywords = []string{"$id", "$anchor", "$dynamicAnchor"}
)

// repairOutputSchema reports whether clients can compile root, after repairs that do not change which results are valid.
func repairOutputSchema(root *node) bool {
	if root.getKind() != '{' {
		return false
	}
	root.remove("$id") // a client would use one validator for all tools with this ID
	dialect := root.get("$schema").getString()
	if !supportedDialectPattern.MatchString(dialect) {
		root.remove("$schema")
		dialect = "2020-12"
	}
	isPortable := true
	root.walkValues(func(value *node) {
		isPortable = isPortable && !slices.ContainsFunc(identifierKeywords, func(keyword string) bool { return isString(value.get(keyword)) })
	})
	checked := map[*node]bool{}
	for queue := []*node{root}; len(queue) > 0 && isPortable; queue = queue[1:] {
		if checked[queue[0]] {
			continue
		}
		walkSchemas(queue[0], func(schema *node) {
			checked[schema] = true
			isPortable = isPortable && repairOutputKeywords(schema, strings.Contains(dialect, "2020-12"))
			if ref := schema.get("$ref"); ref != nil {
				isPortable = isPortable && isResolvable(root, schema)
				queue = append(queue, resolveRef(root, ref.getString()))
			}
		})
	}
	return isPortable
}

// repairOutputKeywords removes the keywords of schema that are null by mistake, and reports whether the others compile.
func repairOutputKeywords(schema *node, isDraft2020 bool) bool {
	expandBooleanProperties(schema)
	for keyword, value := range schema.iterateMembers() {
		switch isValid := isValidKeyword(keyword, value); {
		case !isValid && value.kind == 'n':
			schema.remove(keyword)
		case !isValid, slices.Contains(unportableKeywords, keyword),
			keyword == "items" && value.kind == '[' && isDraft2020,
			keyword == "nullable" && (listTypes(schema) == nil || value.kind == 'f' && declaresType(schema, "null")),
			keyword == "pattern" && !isPortablePattern(value.getString()),
			keyword == "patternProperties" && slices.ContainsFunc(value.names, func(pattern string) bool { return !isPortablePattern(pattern) }):
			return false
		}
	}
	return true
}

const maxRefChainLength = 32

// isResolvable reports whether the chain of references that starts at schema ends at a schema in root.
func isResolvable(root, schema *node) bool {
	for range maxRefChainLength {
		if schema.get("$ref") == nil {
			return isSchema(schema)
		}
		schema = resolveRef(root, schema.get("$ref").getString())
	}
	return false
}
