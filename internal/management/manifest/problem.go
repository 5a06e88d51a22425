package manifest

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
)

// The codes of errors that the file's content causes.
const (
	CodeInvalid     = "invalid_configuration" // the details are a []Problem
	CodeTestsFailed = "tests_failed"          // the details are a Result
)

const maxProblems = 20

// Problem is an error or a warning about a file. Line is 0 if it does not refer to a line.
type Problem struct {
	Line    int    `json:"line"`
	Message string `json:"message"`
}

func newProblemsError(kind apierror.Kind, problems ...Problem) error {
	slices.SortStableFunc(problems, func(a, b Problem) int { return cmp.Compare(a.Line, b.Line) })
	problems = slices.Compact(problems) // an error in an anchor is reported once for each alias
	return apierror.New(kind, CodeInvalid, "line %d: %s", problems[0].Line, problems[0].Message).WithDetails(problems[:min(len(problems), maxProblems)])
}

func newLineError(line int, format string, args ...any) error {
	return newProblemsError(apierror.KindUnprocessable, Problem{line, fmt.Sprintf(format, args...)})
}

// GetProblems returns the problems in a CodeInvalid error, and nil for any other err.
func GetProblems(err error) []Problem {
	if apiErr := apierror.From(err); apiErr != nil && apiErr.Code == CodeInvalid {
		return apiErr.Details.([]Problem)
	}
	return nil
}

// annotateWithLine converts a service's API error to a CodeInvalid error, with the line in n of each invalid field.
func annotateWithLine(n *node, err error) error {
	if db.IsInvalidText(err) {
		return newLineError(n.line, "text must not contain a NUL character")
	}
	apiErr := apierror.From(err)
	if apiErr == nil || apiErr.Code == CodeInvalid {
		return err
	}
	problems := []Problem{{n.line, apiErr.Message}}
	if len(apiErr.Issues) > 0 {
		problems = nil
	}
	for _, issue := range apiErr.Issues {
		line, path := n.locateField(issue.Path)
		problems = append(problems, Problem{line, strings.Replace(issue.Message, strings.Join(issue.Path, "."), strings.Join(path, "."), 1)})
	}
	if apiErr.Kind == apierror.KindForbidden {
		return newProblemsError(apiErr.Kind, problems...)
	}
	return newProblemsError(apierror.KindUnprocessable, problems...)
}

// locateField returns the line of the deepest node on apiPath that exists, and apiPath converted to the file's keys.
func (n *node) locateField(apiPath []string) (line int, filePath []string) {
	line = n.line
	for _, key := range apiPath {
		if n.get(key) == nil {
			key = toFileKey(key)
		}
		if n = n.get(key); n != nil {
			line = cmp.Or(n.line, line)
		}
		filePath = append(filePath, key)
	}
	return line, filePath
}
