package shellscript

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"
)

const (
	maxLength          = 128 << 10
	maxCommands        = 256
	maxRedirects       = 32 // of one command
	maxBraceCommas     = 4  // of one word
	maxFindRoots       = 4
	maxDirectories     = 8
	maxDirectoryLength = 256
	maxDepth           = 8 // of scripts within scripts
)

var (
	errSyntax         = errors.New("the shell script does not parse")
	errUnknownCommand = errors.New("the shell script runs a command that cannot be determined without running it")
	errTooLarge       = fmt.Errorf("the shell script is too large: the limits include %d bytes, %d commands and %d nested scripts", maxLength, maxCommands, maxDepth)
)

// variableDirectoryPattern matches a program with a literal base name in a directory that a variable names, such as "$HOME/go/bin/lint".
var variableDirectoryPattern = regexp.MustCompile(`^("\$(\w+|\{\w+\})(/[\w.-]+)+"|\$(HOME|PWD)(/[\w.-]+)+)$`)

// ListCommands returns every command of script, including those in pipelines, substitutions and function bodies, and those that a
// program such as sudo or sh -c runs. It fails if a program's name cannot be determined. An error contains no part of script.
func ListCommands(script string) ([]Command, error) {
	w := &walker{directories: []string{"."}, hasSearchPath: strings.Contains(script, "CDPATH"), remainingSize: min(32*len(script)+1024, 4*maxLength)}
	w.visitScript(word{text: script}, scope{})
	if w.err != nil {
		return nil, w.err
	}
	for i := range w.commands {
		if w.commands[i].repeats {
			w.commands[i].directories = w.directories
		}
		w.commands[i].resolvePaths()
	}
	return w.commands, nil
}

type walker struct {
	commands      []Command
	directories   []string // the possible working directories, since any cd can fail or be skipped
	hasSearchPath bool     // CDPATH may redirect a relative cd
	hasCallback   bool     // a function or a trap may change the directory during any command
	parsedBytes   int
	remainingSize int // bounds the size of commands, since wrappers and inherited redirections repeat words
	err           error
}

// scope is what a command inherits from the constructs that contain it.
type scope struct {
	source    string
	depth     int
	inputs    []string
	redirects []Redirect
	env       []string
	repeats   bool // in a loop, a function or a trap, so it can run after a later cd
}

func (w *walker) fail(err error) { w.err = cmp.Or(w.err, err) }

func (w *walker) visitScript(script word, s scope) {
	s.source, s.depth, w.parsedBytes = script.text, s.depth+1, w.parsedBytes+len(script.text)
	switch {
	case script.isExpanded():
		w.fail(errUnknownCommand)
	case w.parsedBytes > maxLength || s.depth > maxDepth:
		w.fail(errTooLarge)
	case strings.ContainsAny(script.text, "\x00\r"): // the parser reads a carriage return as whitespace, and Bash does not
		w.fail(errSyntax)
	default:
		file, err := syntax.NewParser().Parse(strings.NewReader(script.text), "")
		if err != nil {
			w.fail(errSyntax)
			return
		}
		w.visitChildren(file, s)
	}
}

// visitChildren visits the outermost statements in node. It returns the output substitutions, >(...), without visiting them.
func (w *walker) visitChildren(node syntax.Node, s scope) (outputs []*syntax.Stmt) {
	syntax.Walk(node, func(child syntax.Node) bool {
		switch child := child.(type) {
		case *syntax.Stmt:
			w.visitStatement(child, s)
			return false
		case *syntax.ProcSubst:
			if child.Op == syntax.CmdOut {
				outputs = append(outputs, child.Stmts...)
				return false
			}
		case *syntax.ExtGlob: // the parser does not look for substitutions in its pattern
			if strings.ContainsAny(child.Pattern.Value, "$`<>") {
				w.fail(errUnknownCommand)
			}
		case *syntax.ParamExp: // ${name@P} runs the substitutions in the value
			if child.Exp != nil && child.Exp.Op == syntax.OtherParamOps {
				w.fail(errUnknownCommand)
			}
		}
		return w.err == nil
	})
	return outputs
}

// visitStatement returns the possible working directories after statement has succeeded, or nil if they are w.directories.
func (w *walker) visitStatement(statement *syntax.Stmt, outer scope) (successDirectories []string) {
	if len(outer.redirects)+len(statement.Redirs) > maxRedirects {
		w.fail(errTooLarge)
	}
	if w.err != nil {
		return nil
	}
	first, s := len(w.commands), outer
	var outputs []*syntax.Stmt
	for _, node := range statement.Redirs {
		outputs = append(outputs, w.visitChildren(node, outer)...)
		s.redirects = append(slices.Clip(s.redirects), readRedirect(node, s.source))
	}
	s, firstRedirected := w.addInputs(s, first), len(w.commands)
	switch command := statement.Cmd.(type) {
	case nil:
	case *syntax.CallExpr, *syntax.DeclClause:
		outputs = append(outputs, w.visitChildren(command, outer)...)
		words, names := readSimpleCommand(command, s.source)
		s.env = append(slices.Clip(s.env), names...)
		w.addCommand(words, w.addInputs(s, first))
		if w.err == nil && len(words) > 0 && words[0].text == "cd" {
			successDirectories = w.listTargets(w.commands[len(w.commands)-1])
		}
	case *syntax.BinaryCmd:
		if command.Op == syntax.AndStmt {
			successDirectories = w.visitAndList(command, s)
			break
		}
		w.visitStatement(command.X, s)
		if command.Op == syntax.Pipe || command.Op == syntax.PipeAll {
			s = w.addInputs(s, first)
		}
		w.visitStatement(command.Y, s)
	case *syntax.ForClause, *syntax.WhileClause, *syntax.FuncDecl:
		_, isFunction := command.(*syntax.FuncDecl)
		s.repeats, w.hasCallback = true, w.hasCallback || isFunction
		outputs = append(outputs, w.visitChildren(command, s)...)
	default:
		outputs = append(outputs, w.visitChildren(command, s)...)
	}
	if len(statement.Redirs) > 0 && len(w.commands) == firstRedirected {
		w.addCommand(nil, s)
	}
	for _, output := range outputs {
		w.visitStatement(output, w.addInputs(outer, first))
	}
	if statement.Negated || statement.Background || w.hasCallback {
		return nil
	}
	return successDirectories
}

// visitAndList is visitStatement for X && Y, where Y runs only if a cd in X has succeeded.
func (w *walker) visitAndList(list *syntax.BinaryCmd, s scope) (successDirectories []string) {
	successDirectories = w.visitStatement(list.X, s)
	failureDirectories := w.directories
	if successDirectories != nil {
		w.directories = successDirectories
	}
	if successDirectories = w.visitStatement(list.Y, s); successDirectories == nil {
		successDirectories = w.directories
	}
	w.addDirectories(failureDirectories)
	return successDirectories
}

// addInputs returns s with the programs of commands[first:] among its inputs.
func (w *walker) addInputs(s scope, first int) scope {
	s.inputs = slices.Clip(s.inputs)
	for i := first; i < len(w.commands); i++ {
		if program := w.commands[i].Program; !slices.Contains(s.inputs, program) {
			s.inputs = append(s.inputs, program)
		}
	}
	return s
}

// readSimpleCommand returns the words of a call or a declaration such as export, and the names that it assigns.
func readSimpleCommand(node syntax.Command, source string) (words []word, names []string) {
	var assignments []*syntax.Assign
	switch command := node.(type) {
	case *syntax.DeclClause:
		words, assignments = []word{{text: command.Variant.Value}}, command.Args
	case *syntax.CallExpr:
		assignments = command.Assigns
		for index, argument := range command.Args {
			if index == 0 {
				words = append(words, readWord(argument, source))
			} else {
				words = append(words, expandBraces(argument, source)...)
			}
		}
	}
	for _, assignment := range assignments {
		if assignment.Name != nil {
			names = append(names, assignment.Name.Value)
		} else if assignment.Value != nil {
			words = append(words, readWord(assignment.Value, source))
		}
	}
	return words, names
}

func readRedirect(node *syntax.Redirect, source string) Redirect {
	target := readWord(node.Word, source)
	redirect := Redirect{Operator: node.Op.String(), Target: target.text, target: target}
	if node.Hdoc != nil {
		escapable := ""
		if delimiter := node.Word.Lit(); delimiter != "" && !strings.Contains(delimiter, `\`) {
			escapable = "$`\\"
		}
		redirect.target = readQuotedParts(node.Hdoc.Parts, escapable)
	}
	return redirect
}

func (w *walker) addCommand(words []word, s scope) {
	if w.remainingSize -= measureCommand(words, s.redirects); w.remainingSize < 0 || len(w.commands) == maxCommands {
		w.fail(errTooLarge)
	} else if len(words) > 0 && words[0].isExpanded() && !variableDirectoryPattern.MatchString(words[0].text) {
		w.fail(errUnknownCommand)
	}
	if w.err != nil {
		return
	}
	c := newCommand(words)
	c.Redirects, c.Env, c.Inputs, c.directories, c.repeats = s.redirects, s.env, s.inputs, w.directories, s.repeats
	w.commands = append(w.commands, c)
	if c.Program == "cd" || c.Program == "pushd" {
		w.addDirectories(w.listTargets(c))
	} else if len(words) > 0 {
		w.addInnerCommands(c.Program, words[1:], s)
	}
}

// measureCommand approximates the bytes that a command retains.
func measureCommand(words []word, redirects []Redirect) (size int) {
	const stringHeaderSize = 16
	for _, w := range words {
		size += stringHeaderSize + len(w.text) + measureCommand(w.roots, nil)
	}
	for _, redirect := range redirects {
		size += stringHeaderSize + len(redirect.Target)
	}
	return size
}

// listTargets returns the possible working directories after c, a cd or a pushd, has succeeded.
func (w *walker) listTargets(c Command) []string {
	if len(c.operands) != 1 || c.Operands[0] == "-" || c.repeats || w.hasSearchPath {
		return []string{UnknownPath}
	}
	targets := c.operands[0].listPaths(c.directories)
	if slices.ContainsFunc(targets, func(target string) bool { return len(target) > maxDirectoryLength }) {
		return []string{UnknownPath}
	}
	return targets
}

func (w *walker) addDirectories(targets []string) {
	w.directories = slices.Compact(slices.Sorted(slices.Values(slices.Concat(w.directories, targets))))
	if len(w.directories) > maxDirectories {
		w.directories = []string{UnknownPath}
	}
}
