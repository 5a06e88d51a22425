package discovery

import (
	"cmp"
	"math"
	"regexp"
	"slices"
	"strings"
)

// The standard BM25 parameters, and the weights of matches relative to an exact match in the description.
const (
	bm25K1       = 1.2
	bm25B        = 0.75
	nameWeight   = 3
	prefixWeight = 0.5 // applies to a term of which the query term is only a prefix
)

// A term is a sequence of letters or of digits. An upper-case letter starts a new term, as in createIssue and HTTPServer.
var (
	termPattern            = regexp.MustCompile(`\p{Han}|\p{Lu}*[\p{Ll}\p{M}]+|\p{Lu}+|[\p{Lo}\p{Lm}\p{M}]+|\p{N}+`)
	acronymBoundaryPattern = regexp.MustCompile(`(\p{Lu}{2,})(\p{Lu}\p{Ll}{2})`)
	pluralSuffixReplacer   = strings.NewReplacer("ies ", "y", "ss ", "ss", "s ", "", " ", "")
)

func tokenize(text string) []string {
	terms := termPattern.FindAllString(acronymBoundaryPattern.ReplaceAllString(text, "$1 $2"), -1)
	for i, token := range terms {
		if terms[i] = strings.ToLower(token); len(token) > 3 {
			terms[i] = pluralSuffixReplacer.Replace(terms[i] + " ")
		}
	}
	return terms
}

// Terms are a tool's search terms, sorted. Each term is repeated according to its weight.
type Terms []string

// ExtractTerms tokenizes the tool's names and description. Callers should cache the result per tool.
func (t Tool) ExtractTerms() Terms {
	nameTerms := tokenize(t.Scope + " " + t.Title)
	terms := slices.Concat(slices.Repeat(nameTerms, nameWeight), tokenize(t.Connection.ApplicationName+" "+t.Description))
	slices.Sort(terms)
	return terms
}

func (t Terms) computeFrequency(term string) (frequency float64) {
	first, _ := slices.BinarySearch(t, term)
	for _, candidate := range t[first:] {
		if candidate == term {
			frequency++
		} else if len(term) >= 3 && strings.HasPrefix(candidate, term) {
			frequency += prefixWeight
		} else {
			break
		}
	}
	return frequency
}

// Search returns the tools that match query, in descending order of BM25 score. An exact name match ranks first.
// A blank query matches every tool.
func Search(tools []Tool, getTerms func(Tool) Terms, query string) []Tool {
	if query = strings.TrimSpace(query); query == "" {
		return tools
	}
	type match struct {
		Tool
		terms            Terms
		frequency, score float64
	}
	matches, meanLength := make([]match, len(tools)), 0.0
	for i, tool := range tools {
		matches[i] = match{Tool: tool, terms: getTerms(tool)}
		meanLength += float64(len(matches[i].terms)) / float64(len(tools))
		if query == tool.GatewayName || query == tool.Name {
			matches[i].score = math.Inf(1)
		}
	}
	for _, term := range slices.Compact(slices.Sorted(slices.Values(tokenize(query)))) {
		var documentFrequency float64
		for i := range matches {
			if matches[i].frequency = matches[i].terms.computeFrequency(term); matches[i].frequency > 0 {
				documentFrequency++
			}
		}
		inverseDocumentFrequency := math.Log(1 + (float64(len(tools))-documentFrequency+0.5)/(documentFrequency+0.5))
		for i, m := range matches {
			lengthFactor := 1 - bm25B + bm25B*float64(len(m.terms))/meanLength
			matches[i].score += inverseDocumentFrequency * m.frequency * (bm25K1 + 1) / (m.frequency + bm25K1*lengthFactor)
		}
	}
	matches = slices.DeleteFunc(matches, func(m match) bool { return m.score == 0 })
	slices.SortStableFunc(matches, func(a, b match) int { return cmp.Compare(b.score, a.score) })
	ranked := make([]Tool, len(matches))
	for i, m := range matches {
		ranked[i] = m.Tool
	}
	return ranked
}
