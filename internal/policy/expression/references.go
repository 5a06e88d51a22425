package expression

import (
	"slices"
	"strings"

	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/types"
)

// listReferences returns each identifier in tree, followed by the constant field names that are selected from it.
func listReferences(tree *ast.AST) (references [][]string) {
	for _, node := range ast.MatchDescendants(ast.NavigateAST(tree), ast.KindMatcher(ast.IdentKind)) {
		path := []string{node.AsIdent()}
		for parent, found := node.Parent(); found; parent, found = parent.Parent() {
			name, isSelection := getSelectedField(parent)
			if !isSelection {
				break
			}
			path = append(path, name)
		}
		references = append(references, path)
	}
	return references
}

// getSelectedField returns the name in x.name, x.?name, x["name"] or x[?"name"].
func getSelectedField(node ast.Expr) (name string, isSelection bool) {
	if node.Kind() == ast.SelectKind {
		return node.AsSelect().FieldName(), true
	}
	if !slices.Contains([]string{operators.Index, operators.OptIndex, operators.OptSelect}, node.AsCall().FunctionName()) {
		return "", false
	}
	key, isString := node.AsCall().Args()[1].AsLiteral().(types.String)
	return string(key), isString
}

// ListArgumentPaths returns the sorted paths of the fields of args that the expression reads, such as "user.id".
// A path ends before a list index or a computed key.
func (p *Program) ListArgumentPaths() (paths []string) {
	for _, reference := range p.references {
		if reference[0] == "args" && len(reference) > 1 {
			paths = append(paths, strings.Join(reference[1:], "."))
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// ListComparedToolNames returns the string literals that the expression compares with tool.name, by ==, != or in.
func (p *Program) ListComparedToolNames() (names []string) {
	for _, node := range ast.MatchDescendants(ast.NavigateAST(p.tree), ast.KindMatcher(ast.CallKind)) {
		call := node.AsCall()
		if !slices.Contains([]string{operators.Equals, operators.NotEquals, operators.In}, call.FunctionName()) || !slices.ContainsFunc(call.Args(), isToolName) {
			continue
		}
		for _, operand := range slices.Concat(call.Args(), call.Args()[1].AsList().Elements()) {
			if name, isString := operand.AsLiteral().(types.String); isString {
				names = append(names, string(name))
			}
		}
	}
	return names
}

func isToolName(node ast.Expr) bool {
	return node.Kind() == ast.SelectKind && node.AsSelect().FieldName() == "name" && node.AsSelect().Operand().AsIdent() == "tool"
}

// MayRead reports whether the result can depend on a variable or its field, such as ("now") or ("caller", "tokenId").
func (p *Program) MayRead(path ...string) bool {
	return slices.ContainsFunc(p.references, func(reference []string) bool {
		length := min(len(reference), len(path))
		return slices.Equal(reference[:length], path[:length])
	})
}

func (p *Program) referencesField(name string) bool {
	return slices.ContainsFunc(p.references, func(reference []string) bool { return slices.Contains(reference[1:], name) })
}
