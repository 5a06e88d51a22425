package toolschema

import (
	"slices"
	"strings"
)

// maxFlattenedSchemas bounds the branches that flattenRoot visits.
const maxFlattenedSchemas = 500

// flattenRoot removes the keywords that model APIs reject at the root of an input schema, and lists the properties of its branches in the root.
func flattenRoot(root *node) {
	root.remove("enum", "not")
	if !slices.ContainsFunc(combinatorKeywords, func(keyword string) bool { return root.get(keyword) != nil }) {
		return
	}
	f := flattener{root: root, visited: map[*node]bool{}, declarations: newObject()}
	required := removeDuplicates(f.collectProperties(root))
	properties := root.ensureObject("properties")
	for name, declarations := range f.declarations.iterateMembers() {
		if own := properties.get(name); own != nil && len(own.names) > 0 {
			continue // the root's own declaration applies to every branch
		}
		declarations.items = removeDuplicates(declarations.items)
		property := declarations.items[0]
		if len(declarations.items) > 1 {
			property = newObject()
			property.set("anyOf", declarations)
		}
		properties.set(name, parseNode(property.encode())) // a copy, so that the document remains a tree
	}
	if len(required) > 0 {
		root.set("required", newArray(required...))
	}
	if len(f.notes) > 0 {
		root.set("description", newString(strings.TrimSpace(root.get("description").getString()+" "+strings.Join(f.notes, " "))))
	}
	for _, keyword := range combinatorKeywords {
		retainReferencedBranches(root, keyword)
		root.remove(keyword)
	}
}

type flattener struct {
	root         *node
	visited      map[*node]bool
	declarations *node    // for each property name, an array of its non-empty schemas, or of one empty schema
	notes        []string // describe the alternatives that the flat schema cannot express
}

// collectProperties adds the properties of schema and its branches to f.declarations, and returns the names that every valid value has.
func (f *flattener) collectProperties(schema *node) (required []*node) {
	if schema.getKind() != '{' {
		return nil
	}
	required = slices.Clone(schema.get("required").getItems())
	if f.visited[schema] || len(f.visited) >= maxFlattenedSchemas {
		return required
	}
	f.visited[schema] = true
	for name, property := range schema.get("properties").iterateMembers() {
		declarations := slices.DeleteFunc(f.declarations.get(name).getItems(), func(earlier *node) bool { return len(earlier.names) == 0 })
		if len(property.names) > 0 || len(declarations) == 0 {
			declarations = append(declarations, property)
		}
		f.declarations.set(name, newArray(declarations...))
	}
	target := resolveRef(f.root, schema.get("$ref").getString())
	if target.getKind() == '{' && !f.visited[target] {
		repairSchemas(target) // it may be under a keyword that walkSchemas does not know
	}
	for _, branch := range slices.Concat(schema.get("allOf").getItems(), []*node{target}) {
		required = append(required, f.collectProperties(branch)...)
	}
	return slices.Concat(required, f.collectAlternatives(schema.get("anyOf")), f.collectAlternatives(schema.get("oneOf")))
}

// collectAlternatives returns the names that all branches require.
func (f *flattener) collectAlternatives(branches *node) (common []*node) {
	var alternatives []string
	for index, branch := range branches.getItems() {
		required := removeDuplicates(f.collectProperties(branch))
		isRequired := map[string]bool{}
		for _, name := range required {
			isRequired[name.getString()] = true
		}
		alternatives = append(alternatives, string(newArray(required...).encode()))
		if index == 0 {
			common = required
		}
		common = slices.DeleteFunc(common, func(name *node) bool { return !isRequired[name.getString()] })
	}
	if alternatives = slices.Compact(alternatives); len(alternatives) > 1 && !slices.Contains(alternatives, "[]") {
		f.notes = append(f.notes, "One of these sets of properties is required: "+strings.Join(alternatives, " or ")+".")
	}
	return common
}

// retainReferencedBranches moves the root's keyword into $defs if a $ref points into it.
func retainReferencedBranches(root *node, keyword string) {
	name := "root_" + keyword
	var isReferenced bool
	root.walkValues(func(value *node) {
		if rest, found := strings.CutPrefix(value.get("$ref").getString(), "#/"+keyword+"/"); found {
			value.set("$ref", newString("#/$defs/"+name+"/"+keyword+"/"+rest))
			isReferenced = true
		}
	})
	if isReferenced {
		root.ensureObject("$defs").ensureObject(name).set(keyword, root.get(keyword))
	}
}
