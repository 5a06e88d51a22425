package shellscript

import (
	"path"
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"
)

type word struct {
	text      string
	isDynamic bool // it has an expansion other than a glob or a tilde, so text is its source
	hasGlob   bool
	roots     []word // for the {} of find, the directories that contain the file
}

func (w word) isExpanded() bool { return w.isDynamic || w.hasGlob }

// expandBraces returns the words of a literal argument such as src/{a,b}.go. Any other node is one word.
func expandBraces(node *syntax.Word, source string) (words []word) {
	literal := node.Lit()
	if commaCount := strings.Count(literal, ","); commaCount == 0 || commaCount > maxBraceCommas {
		return []word{readWord(node, source)}
	}
	split := *node
	syntax.SplitBraces(&split)
	var expand func(parts []syntax.WordPart)
	expand = func(parts []syntax.WordPart) {
		for index, part := range parts {
			if brace, isBrace := part.(*syntax.BraceExp); isBrace && brace.Sequence {
				words = append(words, word{text: literal, isDynamic: true})
				return
			} else if isBrace {
				for _, element := range brace.Elems {
					expand(slices.Concat(parts[:index], element.Parts, parts[index+1:]))
				}
				return
			}
		}
		if text := (&syntax.Word{Parts: parts}).Lit(); text != "" {
			words = append(words, word{text: removeEscapes(text, func(byte) bool { return true }), hasGlob: strings.ContainsAny(text, "*?[")})
		}
	}
	expand(split.Parts)
	return words
}

// readWord removes the quotes from node, which was parsed from source.
func readWord(node *syntax.Word, source string) word {
	var text strings.Builder
	var w word
	split := *node
	syntax.SplitBraces(&split)
	for _, part := range split.Parts {
		switch part := part.(type) {
		case *syntax.Lit:
			text.WriteString(removeEscapes(part.Value, func(byte) bool { return true }))
			w.hasGlob = w.hasGlob || strings.ContainsAny(part.Value, "*?[")
		case *syntax.SglQuoted:
			text.WriteString(part.Value)
			w.isDynamic = w.isDynamic || part.Dollar && strings.Contains(part.Value, `\`)
		case *syntax.DblQuoted:
			quoted := readQuotedParts(part.Parts, "$`\\\"")
			text.WriteString(quoted.text)
			w.isDynamic = w.isDynamic || quoted.isDynamic
		default:
			w.isDynamic = true
		}
	}
	w.text = text.String()
	w.hasGlob = w.hasGlob && w.text != "[" // the test command
	if w.isDynamic {
		end := min(int(node.End().Offset()), len(source))
		w.text = source[min(int(node.Pos().Offset()), end):end]
	}
	return w
}

// readQuotedParts reads the content of double quotes or of a here-document, where a backslash escapes only the characters in escapable.
func readQuotedParts(parts []syntax.WordPart, escapable string) word {
	var text strings.Builder
	for _, part := range parts {
		literal, isLiteral := part.(*syntax.Lit)
		if !isLiteral {
			return word{isDynamic: true}
		}
		text.WriteString(removeEscapes(literal.Value, func(c byte) bool { return strings.IndexByte(escapable, c) >= 0 }))
	}
	return word{text: text.String()}
}

func removeEscapes(text string, isEscapable func(byte) bool) string {
	result := make([]byte, 0, len(text))
	for i := 0; i < len(text); i++ {
		if text[i] == '\\' && i+1 < len(text) && isEscapable(text[i+1]) {
			i++
		}
		result = append(result, text[i])
	}
	return string(result)
}

// listPaths returns the cleaned path that w names in each of directories.
func (w word) listPaths(directories []string) (paths []string) {
	// A pattern such as .* can match the parent directory.
	mayMatchParent := func(segment string) bool {
		isMatch, _ := path.Match(segment, "..")
		return strings.HasPrefix(segment, ".") && segment != ".." && (isMatch || strings.Contains(segment, "["))
	}
	switch {
	case w.roots != nil:
		for _, root := range w.roots {
			for _, directory := range root.listPaths(directories) {
				if directory == UnknownPath {
					return []string{UnknownPath}
				}
				paths = append(paths, path.Join(directory, w.text))
			}
		}
		return paths
	case w.isDynamic, strings.HasPrefix(w.text, "~"), w.hasGlob && slices.ContainsFunc(strings.Split(w.text, "/"), mayMatchParent):
		return []string{UnknownPath}
	case path.IsAbs(w.text):
		return []string{path.Clean(w.text)}
	}
	for _, directory := range directories {
		if directory == UnknownPath {
			return []string{UnknownPath}
		}
		paths = append(paths, path.Join(directory, w.text))
	}
	return paths
}
