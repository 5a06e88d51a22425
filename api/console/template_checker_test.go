package console

import (
	"fmt"
	"html/template"
	"maps"
	"reflect"
	"strings"
	"text/template/parse"
)

// staticValue is what is known about a template expression without executing it.
type staticValue struct {
	typ         reflect.Type  // nil if unknown
	addressable bool          // methods with a pointer receiver can be called
	items       []staticValue // the arguments of the list call that produced the value
	literal     parse.Node    // set for a constant
}

func newStaticValue[T any]() staticValue { return staticValue{typ: reflect.TypeFor[T]()} }

// templateChecker type-checks every branch of a template and of the templates that it invokes.
// It tracks the type of each item of a list call, because shared templates receive their arguments that way.
type templateChecker struct {
	templates      *template.Template
	dynamicTypes   map[string]reflect.Type // by field name: the concrete type stored in a field of type any
	visited        map[string]bool         // template names
	permissionKeys map[string]bool         // the arguments of HasPermission
	errors         []string
	tree           *parse.Tree // the template being checked
}

func newTemplateChecker(templates *template.Template) *templateChecker {
	return &templateChecker{templates: templates, visited: map[string]bool{}, permissionKeys: map[string]bool{}}
}

func (c *templateChecker) addError(node parse.Node, format string, args ...any) staticValue {
	location, _ := c.tree.ErrorContext(node)
	c.errors = append(c.errors, location+": "+fmt.Sprintf(format, args...))
	return staticValue{}
}

func (c *templateChecker) checkTemplate(name string, dot staticValue) {
	found := c.templates.Lookup(name)
	if found == nil {
		c.errors = append(c.errors, fmt.Sprintf("template %q is not defined", name))
		return
	}
	parent := c.tree
	c.tree, c.visited[name] = found.Tree, true
	c.checkList(found.Tree.Root, dot, map[string]staticValue{"$": dot})
	c.tree = parent
}

func (c *templateChecker) checkList(list *parse.ListNode, dot staticValue, variables map[string]staticValue) {
	if list == nil {
		return
	}
	for _, node := range list.Nodes {
		scope := maps.Clone(variables)
		switch node := node.(type) {
		case *parse.ActionNode:
			c.checkPipeline(node.Pipe, dot, variables)
		case *parse.TemplateNode:
			c.checkTemplate(node.Name, c.checkPipeline(node.Pipe, dot, scope))
		case *parse.IfNode:
			c.checkPipeline(node.Pipe, dot, scope)
			c.checkList(node.List, dot, scope)
			c.checkList(node.ElseList, dot, scope)
		case *parse.WithNode:
			c.checkList(node.List, c.checkPipeline(node.Pipe, dot, scope), scope)
			c.checkList(node.ElseList, dot, scope)
		case *parse.RangeNode:
			c.checkRange(node, dot, scope)
		}
	}
}

func (c *templateChecker) checkRange(node *parse.RangeNode, dot staticValue, scope map[string]staticValue) {
	collection := c.checkPipeline(node.Pipe, dot, scope)
	key, elements := newStaticValue[int](), collection.items
	if elements == nil {
		elements = []staticValue{c.getElement(node, collection)}
		if collection.typ != nil && collection.typ.Kind() == reflect.Map {
			key.typ = collection.typ.Key()
		}
	}
	for _, element := range elements {
		if declared := node.Pipe.Decl; len(declared) > 0 {
			scope[declared[0].Ident[0]] = key
			scope[declared[len(declared)-1].Ident[0]] = element
		}
		c.checkList(node.List, element, scope)
	}
	c.checkList(node.ElseList, dot, scope)
}

func (c *templateChecker) getElement(node parse.Node, collection staticValue) staticValue {
	if typ := collection.typ; typ != nil && (typ.Kind() == reflect.Slice || typ.Kind() == reflect.Map) {
		return staticValue{typ: typ.Elem(), addressable: typ.Kind() == reflect.Slice}
	}
	return c.addError(node, "%v is not a slice or a map", collection.typ)
}

func (c *templateChecker) checkPipeline(pipe *parse.PipeNode, dot staticValue, variables map[string]staticValue) (result staticValue) {
	if pipe == nil {
		return result
	}
	for i, command := range pipe.Cmds {
		var args []staticValue
		for _, arg := range command.Args[1:] {
			args = append(args, c.checkExpression(arg, dot, variables, nil))
		}
		if i > 0 {
			args = append(args, result)
		}
		result = c.checkExpression(command.Args[0], dot, variables, args)
	}
	for _, variable := range pipe.Decl {
		variables[variable.Ident[0]] = result
	}
	return result
}

func (c *templateChecker) checkExpression(node parse.Node, dot staticValue, variables map[string]staticValue, args []staticValue) staticValue {
	switch node := node.(type) {
	case *parse.DotNode:
		return dot
	case *parse.PipeNode:
		return c.checkPipeline(node, dot, variables)
	case *parse.FieldNode:
		return c.checkSelectors(node, dot, node.Ident, args)
	case *parse.VariableNode:
		return c.checkSelectors(node, variables[node.Ident[0]], node.Ident[1:], args)
	case *parse.ChainNode:
		return c.checkSelectors(node, c.checkExpression(node.Node, dot, variables, nil), node.Field, args)
	case *parse.IdentifierNode:
		return c.checkFunction(node, args)
	case *parse.StringNode:
		return staticValue{typ: reflect.TypeFor[string](), literal: node}
	case *parse.BoolNode:
		return staticValue{typ: reflect.TypeFor[bool](), literal: node}
	case *parse.NumberNode:
		if node.IsInt {
			return staticValue{typ: reflect.TypeFor[int](), literal: node}
		}
		return staticValue{typ: reflect.TypeFor[float64](), literal: node}
	default:
		return staticValue{}
	}
}

// checkSelectors resolves a chain such as .A.B.C. Only the last name receives args.
func (c *templateChecker) checkSelectors(node parse.Node, value staticValue, names []string, args []staticValue) staticValue {
	for i, name := range names {
		if i < len(names)-1 {
			value = c.checkSelector(node, value, name, nil)
		} else {
			value = c.checkSelector(node, value, name, args)
		}
	}
	return value
}

func (c *templateChecker) checkSelector(node parse.Node, receiver staticValue, name string, args []staticValue) staticValue {
	typ := receiver.typ
	if typ == nil {
		return c.addError(node, "cannot select %s from a value of unknown type", name)
	}
	if typ.Kind() == reflect.Pointer {
		typ, receiver.addressable = typ.Elem(), true
	}
	methodSet := typ
	if receiver.addressable {
		methodSet = reflect.PointerTo(typ)
	}
	if method, ok := methodSet.MethodByName(name); ok && typ.Kind() != reflect.Interface {
		if name == "HasPermission" && len(args) == 1 {
			c.permissionKeys[strings.Trim(fmt.Sprint(args[0].literal), `"`)] = true
		}
		return c.checkCall(node, name, method.Type, append([]staticValue{{}}, args...))
	}
	if typ.Kind() == reflect.Struct && len(args) == 0 {
		if field, ok := typ.FieldByName(name); ok && field.IsExported() {
			if field.Type.Kind() == reflect.Interface {
				return staticValue{typ: c.dynamicTypes[name]}
			}
			return staticValue{typ: field.Type, addressable: receiver.addressable}
		}
	}
	return c.addError(node, "%v has no field or method %s that takes %d arguments", receiver.typ, name, len(args))
}

func (c *templateChecker) checkFunction(node *parse.IdentifierNode, args []staticValue) staticValue {
	switch node.Ident {
	case "list":
		return staticValue{typ: reflect.TypeFor[[]any](), items: args}
	case "index":
		index, isConstant := args[1].literal.(*parse.NumberNode)
		if items := args[0].items; items == nil || !isConstant {
			return c.getElement(node, args[0])
		} else if int(index.Int64) < len(items) {
			return items[index.Int64]
		}
		return staticValue{} // an optional item, which the template guards with len
	case "and", "or":
		for _, arg := range args {
			if arg.typ != args[0].typ {
				return staticValue{}
			}
		}
		return staticValue{typ: args[0].typ}
	case "eq", "ne", "lt", "le", "gt", "ge":
		for _, arg := range args[1:] {
			if a, b := args[0].typ, arg.typ; a != nil && b != nil && a.Kind() != b.Kind() && (!reflect.Zero(a).CanInt() || !reflect.Zero(b).CanInt()) {
				c.addError(node, "cannot compare %v with %v", a, b)
			}
		}
		return newStaticValue[bool]()
	case "not":
		return newStaticValue[bool]()
	case "len":
		return newStaticValue[int]()
	case "print", "printf":
		return newStaticValue[string]()
	case "slice":
		return staticValue{typ: args[0].typ}
	}
	if function, ok := templateFuncs[node.Ident]; ok {
		return c.checkCall(node, node.Ident, reflect.TypeOf(function), args)
	}
	return c.addError(node, "templateChecker does not support the function %s", node.Ident)
}

// checkCall applies the argument conversions of text/template: constants adapt to the parameter's type, and pointers are dereferenced.
func (c *templateChecker) checkCall(node parse.Node, name string, signature reflect.Type, args []staticValue) staticValue {
	if len(args) != signature.NumIn() {
		return c.addError(node, "%s is called with the wrong number of arguments", name)
	}
	for i, arg := range args {
		switch expected := signature.In(i); {
		case arg.typ == nil, arg.typ.AssignableTo(expected):
		case arg.literal != nil && arg.typ.Kind() == expected.Kind():
		case arg.typ.Kind() == reflect.Pointer && arg.typ.Elem().AssignableTo(expected):
		default:
			c.addError(node, "%s expects %v, but receives %v", name, expected, arg.typ)
		}
	}
	return staticValue{typ: signature.Out(0)}
}
