package expression

import (
	"path"
	"strings"
	"unicode"
)

// The path functions are lexical and use POSIX syntax.

const (
	errRelativePath = valueFreeError("a path must be absolute")
	errInvalidPath  = valueFreeError("a path must not be empty, start with ~, or contain a backslash or a control character")
)

// cleanPath rejects a backslash, which is a separator on Windows, and a leading ~, which an upstream may expand.
func cleanPath(name string) (string, error) {
	if name == "" || name[0] == '~' || strings.ContainsFunc(name, func(r rune) bool { return r == '\\' || unicode.IsControl(r) }) {
		return "", errInvalidPath
	}
	return path.Clean(name), nil
}

func cleanAbsolutePath(name string) (string, error) {
	cleaned, err := cleanPath(name)
	if err == nil && !path.IsAbs(cleaned) {
		return "", errRelativePath
	}
	return cleaned, err
}

func getBaseName(name string) (string, error) {
	cleaned, err := cleanPath(name)
	return path.Base(cleaned), err
}

func getExtension(name string) (string, error) {
	cleaned, err := cleanPath(name)
	return path.Ext(cleaned), err
}

func resolvePath(directory, name string) (string, error) {
	cleaned, err := cleanPath(name)
	if err != nil || path.IsAbs(cleaned) {
		return cleaned, err
	}
	return cleanAbsolutePath(directory + "/" + cleaned)
}

// containsPath reports whether name is directory or lies below it. Both must be clean and absolute.
func containsPath(directory, name string) bool {
	rest, hasPrefix := strings.CutPrefix(name, directory)
	return hasPrefix && (rest == "" || rest[0] == '/' || directory == "/")
}
