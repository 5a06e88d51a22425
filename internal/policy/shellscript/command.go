// Package shellscript lists the commands that a Bash script can run, without running it.
package shellscript

import (
	"path"
	"slices"
	"strings"
)

// UnknownPath represents a path that depends on an expansion. It is the root, which no other directory contains.
const UnknownPath = "/"

// Command is one simple command. Words are unquoted; a word that contains an expansion keeps its source text.
type Command struct {
	Program   string     `cel:"program"` // the base name in lower case; "" for an assignment or a redirection alone
	Args      []string   `cel:"args"`
	Flags     []string   `cel:"flags"`    // -rf is -r and -f, and --force=x is --force
	Operands  []string   `cel:"operands"` // the other Args
	Redirects []Redirect `cel:"redirects"`
	Env       []string   `cel:"env"`     // the names of the variables that it assigns
	Inputs    []string   `cel:"inputs"`  // the programs whose output reaches it through a pipe or a substitution
	Paths     []string   `cel:"paths"`   // each path that an operand may name: absolute, or relative to the script's initial directory
	Writes    []string   `cel:"writes"`  // the same for the targets of output redirections, except /dev/null
	Dynamic   bool       `cel:"dynamic"` // Args may be incomplete, or it is a shell that reads commands from its input

	operands    []word
	directories []string // the possible working directories
	repeats     bool
}

// Redirect is a redirection of the command, or of a compound command that contains it.
type Redirect struct {
	Operator string `cel:"operator"` // without the file descriptor, such as >>
	Target   string `cel:"target"`

	target word // for a here-document, its body
}

func newCommand(words []word) Command {
	c := Command{Dynamic: slices.ContainsFunc(words, word.isExpanded)}
	if len(words) == 0 {
		return c
	}
	c.Program = strings.ToLower(path.Base(words[0].text))
	if words[0].isDynamic { // its source text matches variableDirectoryPattern
		c.Program = strings.TrimSuffix(c.Program, `"`)
	}
	flagsEnded := false
	for _, w := range words[1:] {
		c.Args = append(c.Args, w.text)
		switch {
		case flagsEnded, w.isDynamic, w.text == "-", !strings.HasPrefix(w.text, "-"):
			c.Operands, c.operands = append(c.Operands, w.text), append(c.operands, w)
		case w.text == "--":
			flagsEnded = true
		case strings.HasPrefix(w.text, "--"):
			name, _, _ := strings.Cut(w.text, "=")
			c.Flags = append(c.Flags, name)
		default:
			for _, letter := range w.text[1:] {
				c.Flags = append(c.Flags, "-"+string(letter))
			}
		}
	}
	return c
}

func (r Redirect) writesFile() bool {
	isDescriptor := r.Operator == ">&" && strings.Trim(r.Target, "0123456789-") == ""
	return strings.Contains(r.Operator, ">") && !isDescriptor && r.Target != "/dev/null"
}

// resolvePaths sets Paths and Writes.
func (c *Command) resolvePaths() {
	for _, operand := range c.operands {
		c.Paths = append(c.Paths, operand.listPaths(c.directories)...)
	}
	for _, redirect := range c.Redirects {
		if redirect.writesFile() {
			c.Writes = append(c.Writes, redirect.target.listPaths(c.directories)...)
		}
	}
}
