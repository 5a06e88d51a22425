package e2e

import (
	"flag"
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
)

const publicNamesPath = "testdata/public-names.txt"

var (
	recordPublicNames = flag.Bool("record-public-names", false, "add the current public names to "+publicNamesPath)

	subcommandPattern  = regexp.MustCompile(`(?m)^  ([a-z][a-z-]*) +[A-Z]`)
	flagPattern        = regexp.MustCompile(`(?m)^  (?:-\w, |    )(--[a-z0-9-]+)`)
	metricPattern      = regexp.MustCompile(`^toolgate(_[a-z]+){2,}$`)
	auditActionPattern = regexp.MustCompile(`^[a-z_]+\.[a-z_]+ed(_[a-z_]+)?$`)
	codePattern        = regexp.MustCompile(`^[a-z]+(_[a-z]+)+$`)
	codeNamePattern    = regexp.MustCompile(`^([cC]ode|[rR]eason)`)
)

// publicNames is a set of lines of the form "<kind> <name>".
type publicNames map[string]bool

// Programs depend on these names, so renaming a Go identifier must not change them. `make freeze-release` pins new ones.
func TestPublicNamesArePinned(t *testing.T) {
	document := gjson.ParseBytes(newCompany(t).admin.get("/openapi.json").requireOK().Body)
	current := publicNames{}
	current.addOpenAPINames(document)
	current.addCommandNames(t)
	literals := current.addSourceNames(t)

	text, err := os.ReadFile(publicNamesPath)
	require.NoError(t, err)
	var missing []string
	for line := range strings.Lines(string(text)) {
		line = strings.TrimSpace(line)
		kind, name, _ := strings.Cut(line, " ")
		isInSource := literals[name] || literals[strings.TrimPrefix(name, "tool_gateway.")] // the code prepends this prefix to some actions
		if !current[line] && (!isInSource || !slices.Contains([]string{"metric", "action", "code"}, kind)) {
			missing = append(missing, line)
		}
		current[line] = true
	}
	assert.Empty(t, missing, "a renamed Go type needs an entry in api/openapi/schemanames.go")
	if *recordPublicNames {
		require.NoError(t, os.WriteFile(publicNamesPath, []byte(strings.Join(slices.Sorted(maps.Keys(current)), "\n")+"\n"), 0o644))
	}
}

func (names publicNames) addOpenAPINames(document gjson.Result) {
	for name, schema := range document.Get("components.schemas").Map() {
		names["schema "+name] = true
		names.addFields(name, schema)
	}
	for path, operations := range document.Get("paths").Map() {
		for method, operation := range operations.Map() {
			operationID := operation.Get("operationId").Str
			names["route "+strings.ToUpper(method)+" "+path+" "+operationID] = true
			for _, parameter := range operation.Get(`parameters.#(in=="query")#.name`).Array() {
				names["query "+operationID+"?"+parameter.Str] = true
			}
			names.addFields(operationID, operation.Get("requestBody.content.application/json.schema"))
		}
	}
}

func (names publicNames) addFields(prefix string, schema gjson.Result) {
	for name, property := range schema.Get("properties").Map() {
		names["field "+prefix+"."+name] = true
		names.addFields(prefix+"."+name, property)
	}
}

// addCommandNames adds the command at path with its flags, and then its subcommands.
func (names publicNames) addCommandNames(t *testing.T, path ...string) {
	help, err := exec.CommandContext(t.Context(), binaryPath, append(slices.Clone(path), "--help")...).Output()
	require.NoError(t, err, path)
	command := strings.Join(append([]string{"command toolgate"}, path...), " ")
	names[command] = true
	localHelp, _, _ := strings.Cut(string(help), "\nGlobal Flags:")
	for _, match := range flagPattern.FindAllStringSubmatch(localHelp, -1) {
		if match[1] != "--help" {
			names[command+" "+match[1]] = true
		}
	}
	_, usage, _ := strings.Cut(localHelp, "Usage:")
	for _, match := range subcommandPattern.FindAllStringSubmatch(usage, -1) {
		if subcommand := match[1]; !slices.Contains([]string{"toolgate", "help", "completion"}, subcommand) {
			names.addCommandNames(t, append(slices.Clone(path), subcommand)...)
		}
	}
}

// addSourceNames adds the metric names, audit actions and reason codes that it recognizes in the product's source.
// It returns all string literals, so that a pinned name still matches after a refactoring moves it.
func (names publicNames) addSourceNames(t *testing.T) (literals map[string]bool) {
	literals = map[string]bool{}
	addCode := func(node ast.Node) {
		if value := getStringLiteral(node); codePattern.MatchString(value) {
			names["code "+value] = true
		}
	}
	inspectNode := func(node ast.Node) bool {
		value := getStringLiteral(node)
		literals[value] = true
		if metricPattern.MatchString(value) {
			names["metric "+value] = true
		} else if auditActionPattern.MatchString(value) {
			names["action "+value] = true
		}
		switch node := node.(type) {
		case *ast.ValueSpec:
			if len(node.Values) == 1 && codeNamePattern.MatchString(node.Names[0].Name) {
				addCode(node.Values[0])
			}
		case *ast.KeyValueExpr:
			if key, isField := node.Key.(*ast.Ident); isField && codeNamePattern.MatchString(key.Name) {
				addCode(node.Value)
			}
		case *ast.CallExpr:
			if function, isQualified := node.Fun.(*ast.SelectorExpr); isQualified && (function.Sel.Name == "New" || function.Sel.Name == "Conflict") {
				for _, argument := range node.Args {
					addCode(argument)
				}
			}
		}
		return true
	}
	for _, root := range []string{"activities", "api", "cmd", "connectors", "internal", "worker", "workflows"} {
		require.NoError(t, filepath.WalkDir(filepath.Join("..", root), func(path string, _ fs.DirEntry, err error) error {
			if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
				return err
			}
			file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
			if err == nil {
				ast.Inspect(file, inspectNode)
			}
			return err
		}))
	}
	return literals
}

// getStringLiteral returns node's value if it is a string literal, and "" otherwise.
func getStringLiteral(node ast.Node) (value string) {
	if literal, isLiteral := node.(*ast.BasicLit); isLiteral && literal.Kind == token.STRING {
		value, _ = strconv.Unquote(literal.Value)
	}
	return value
}
