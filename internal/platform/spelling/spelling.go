// Package spelling finds the intended name for a misspelled one.
package spelling

import (
	"iter"
	"strings"
)

// maxNameLength bounds the quadratic cost of one comparison.
const maxNameLength = 200

// FindNearest returns the candidate with the smallest edit distance to name, ignoring letter case. Of equally near candidates it returns
// the first in lexical order. It returns "" if every candidate differs in more than 2 characters and more than a third of name.
func FindNearest(name string, candidates iter.Seq[string]) (nearest string) {
	if len(name) > maxNameLength {
		return ""
	}
	name = strings.ToLower(name)
	maxDistance := min(max(2, len(name)/3), len(name)-1)
	for candidate := range candidates {
		if lengthDifference := len(candidate) - len(name); max(lengthDifference, -lengthDifference) > maxDistance {
			continue
		}
		distance := computeEditDistance(name, strings.ToLower(candidate))
		if distance < maxDistance || distance == maxDistance && (nearest == "" || candidate < nearest) {
			nearest, maxDistance = candidate, distance
		}
	}
	return nearest
}

// FormatSuggestion returns a sentence to append to an error message, or "" if nearest is empty.
func FormatSuggestion(nearest string) string {
	if nearest == "" {
		return ""
	}
	return `. The nearest name is "` + nearest + `"`
}

// computeEditDistance returns the Levenshtein distance between the bytes of a and b.
func computeEditDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0]++
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
