package shellscript

import (
	"regexp"
	"slices"
	"strings"
)

// wrapper is the syntax of a program that runs the command in its arguments. Any other option makes that command unknown.
type wrapper struct {
	switches, valueOptions string   // the letters of the options without and with a value
	operandCount           int      // before the command
	longOptions            []string // one that has a value ends in =
	acceptsAssignments     bool
}

var wrappers = map[string]wrapper{
	"builtin": {}, "busybox": {}, "nohup": {},
	"command": {switches: "p"},
	"doas":    {switches: "n", valueOptions: "u"},
	"env":     {switches: "i0", valueOptions: "u", acceptsAssignments: true},
	"exec":    {switches: "cl", valueOptions: "a"},
	"ionice":  {switches: "t", valueOptions: "cn"},
	"nice":    {switches: "0123456789", valueOptions: "n"},
	"setsid":  {switches: "cfw"},
	"stdbuf":  {valueOptions: "ioe"},
	"sudo":    {switches: "EHSbkn", valueOptions: "gpu", acceptsAssignments: true},
	"time":    {switches: "pv", valueOptions: "f"},
	"timeout": {switches: "v", valueOptions: "ks", operandCount: 1, longOptions: []string{"--foreground", "--preserve-status", "--kill-after=", "--signal="}},
	"xargs":   {switches: "0prtx", valueOptions: "EILPadns", longOptions: []string{"--no-run-if-empty", "--null", "--max-args=", "--max-procs="}},
}

var shells = []string{"sh", "bash", "dash", "ash", "ksh", "zsh"}

// opaqueWrappers run a command in a way that this package does not follow.
var opaqueWrappers = []string{"alias", "chroot", "flock", "nsenter", "parallel", "runuser", "script", "strace", "su", "unshare", "watch"}

// quotedAssignmentPattern matches an argument such as PATH="$PWD:$PATH", whose expansion is one word.
var quotedAssignmentPattern = regexp.MustCompile(`^\w+="[^"@!]*"$`)

// suppliedArgument represents the arguments that xargs and find supply.
var suppliedArgument = word{text: "{}", isDynamic: true}

// addInnerCommands adds the commands that program, the last added command, runs when it is given arguments.
func (w *walker) addInnerCommands(program string, arguments []word, s scope) {
	syntax, isWrapper := wrappers[program]
	switch {
	case slices.Contains(shells, program):
		w.addShellCommands(arguments, s)
	case slices.Contains(opaqueWrappers, program):
		w.fail(errUnknownCommand)
	case len(arguments) == 0, program == "command" && (arguments[0].text == "-v" || arguments[0].text == "-V"):
	case program == "eval":
		w.visitScript(joinWords(skipOptionTerminator(arguments)), s)
	case program == "trap":
		s.repeats, w.hasCallback, arguments = true, true, skipOptionTerminator(arguments)
		w.visitScript(joinWords(arguments[:min(1, len(arguments))]), s)
	case program == "find":
		w.addFindCommands(arguments, s)
	case isWrapper:
		w.addWrappedCommand(program, syntax, arguments, s)
	}
}

func skipOptionTerminator(arguments []word) []word {
	if len(arguments) > 0 && arguments[0].text == "--" {
		return arguments[1:]
	}
	return arguments
}

func joinWords(words []word) word {
	texts := make([]string, len(words))
	for i, w := range words {
		texts[i] = w.text
	}
	return word{text: strings.Join(texts, " "), isDynamic: slices.ContainsFunc(words, word.isExpanded)}
}

// parseOptions returns the values of the leading options by letter, and the remaining arguments.
func (syntax wrapper) parseOptions(arguments []word) (values map[byte]string, rest []word, ok bool) {
	values = map[byte]string{}
	for rest = arguments; len(rest) > 0 && strings.HasPrefix(rest[0].text, "-") && rest[0].text != "--"; rest = rest[1:] {
		switch option := strings.TrimLeft(rest[0].text[1:], syntax.switches); {
		case option == "", slices.Contains(syntax.longOptions, strings.SplitAfter(rest[0].text, "=")[0]):
		case !strings.Contains(syntax.valueOptions, option[:1]):
			return nil, nil, false
		case len(option) == 1 && len(rest) > 1:
			rest = rest[1:]
			values[option[0]] = rest[0].text
		default:
			values[option[0]] = option[1:]
		}
	}
	return values, skipOptionTerminator(rest), true
}

func (w *walker) addWrappedCommand(program string, syntax wrapper, arguments []word, s scope) {
	values, command, ok := syntax.parseOptions(arguments)
	command = command[min(syntax.operandCount, len(command)):]
	for ; syntax.acceptsAssignments && len(command) > 0 && strings.Contains(command[0].text, "="); command = command[1:] {
		name, _, _ := strings.Cut(command[0].text, "=")
		s.env = append(slices.Clip(s.env), name)
	}
	// An expansion before the command can yield any number of words.
	maySplit := func(w word) bool { return w.isExpanded() && !quotedAssignmentPattern.MatchString(w.text) }
	switch prefix := arguments[:len(arguments)-len(command)]; {
	case !ok, slices.ContainsFunc(prefix, maySplit), len(command) > 0 && strings.HasPrefix(command[0].text, "-"):
		w.fail(errUnknownCommand)
	case len(command) > 0 && program == "xargs":
		w.addCommand(append(markPlaceholder(command, values['I']), suppliedArgument), s)
	case len(command) > 0:
		w.addCommand(command, s)
	}
}

// markPlaceholder returns a copy of words in which those that contain placeholder are dynamic.
func markPlaceholder(words []word, placeholder string) []word {
	words = slices.Clone(words)
	for i := range words {
		if placeholder != "" && strings.Contains(words[i].text, placeholder) {
			words[i].isDynamic, words[i].roots = true, nil
		}
	}
	return words
}

// listFindRoots returns the directories that find searches, or nil if it may report a file outside them.
func listFindRoots(arguments []word) []word {
	rootCount := slices.IndexFunc(arguments, func(w word) bool { return strings.IndexAny(w.text, "-(!") == 0 })
	if rootCount <= 0 || rootCount > maxFindRoots || slices.ContainsFunc(arguments, func(w word) bool { return w.isDynamic || w.text == "-follow" }) {
		return nil
	}
	return arguments[:rootCount]
}

func (w *walker) addFindCommands(arguments []word, s scope) {
	roots := listFindRoots(arguments)
	for start := 0; start < len(arguments); start++ {
		action := arguments[start].text
		if !slices.Contains([]string{"-exec", "-execdir", "-ok", "-okdir"}, action) {
			continue
		}
		end := start + 1
		for end < len(arguments) && arguments[end].text != ";" && (arguments[end].text != "+" || arguments[end-1].text != "{}") {
			end++
		}
		command := markPlaceholder(arguments[start+1:end], "{}")
		for i := range command {
			if command[i].text == "{}" {
				command[i].roots = roots
			}
		}
		if strings.HasSuffix(action, "dir") { // it runs in the directory of each file
			command = append(command, suppliedArgument)
		}
		w.addCommand(command, s)
		start = end
	}
}

// addShellCommands adds the script that a shell is given with -c or in a here-document.
func (w *walker) addShellCommands(arguments []word, s scope) {
	hasScriptOption := false
	for len(arguments) > 0 && !arguments[0].isDynamic && strings.IndexAny(arguments[0].text, "-+") == 0 {
		option, valueCount := arguments[0].text, 0
		if option == "--rcfile" || option == "--init-file" {
			valueCount = 1
		} else if !strings.HasPrefix(option, "--") {
			hasScriptOption, valueCount = hasScriptOption || strings.Contains(option, "c"), strings.Count(strings.ToLower(option), "o")
		}
		arguments = arguments[min(1+valueCount, len(arguments)):]
	}
	if hasScriptOption && len(arguments) > 0 {
		w.visitScript(arguments[0], s)
		return
	}
	if len(arguments) == 0 || len(s.inputs) > 0 {
		w.commands[len(w.commands)-1].Dynamic = true
	}
	isDocument := func(r Redirect) bool { return strings.HasPrefix(r.Operator, "<<") }
	redirects := s.redirects
	s.redirects = slices.DeleteFunc(slices.Clone(redirects), isDocument)
	for _, redirect := range redirects {
		if isDocument(redirect) {
			w.visitScript(redirect.target, s)
		}
	}
}
