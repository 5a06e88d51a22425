package catalog

import (
	"encoding/json/jsontext"
	"regexp"
	"slices"
	"strings"

	"toolgate/internal/policy"
)

var (
	destructiveVerbs = strings.Fields(`delete remove destroy unpublish drop purge erase wipe truncate terminate kill revoke uninstall rm rmdir`)
	writeVerbs       = strings.Fields(`create update write send publish mutate add insert upsert modify append execute exec save submit`)
	// ambiguousWriteWords can also be nouns, as in get_post, so they indicate a write only if the name does not start with a read verb.
	ambiguousWriteWords = strings.Fields(`set post mark archive put patch edit upload transfer pay charge merge move reset cancel`)
	readVerbs           = strings.Fields(`read get list search find fetch describe show view lookup count inspect retrieve`)
	// conjunctions indicate a second operation of unknown risk.
	conjunctions = strings.Fields(`and or then`)

	wordPattern      = regexp.MustCompile(`[A-Z]?[a-z]+|[A-Z]+`)
	acronymPattern   = regexp.MustCompile(`([A-Z])([A-Z][a-z])`)
	namespacePattern = regexp.MustCompile(`^.*([./:]|__)`)
)

// riskHints are the annotations that affect risk. They are raw JSON, since an upstream may send any type.
type riskHints struct {
	ReadOnlyHint    jsontext.Value `json:"readOnlyHint"`
	WriteHint       jsontext.Value `json:"writeHint"`
	DestructiveHint jsontext.Value `json:"destructiveHint"`
	Destructive     jsontext.Value `json:"destructive"`
}

// classifyRisk derives a tool's risk from its name and annotations. Either can raise the risk. The default is write.
func classifyRisk(name string, h riskHints) policy.Risk {
	words := splitWords(name)
	hasAnyWord := func(candidates []string) bool {
		return slices.ContainsFunc(words, func(w string) bool { return slices.Contains(candidates, w) })
	}
	switch {
	case h.DestructiveHint.Kind() == 't', h.Destructive.Kind() == 't', hasAnyWord(destructiveVerbs):
		return policy.RiskDestructive
	case h.ReadOnlyHint.Kind() == 'f', h.WriteHint.Kind() == 't', hasAnyWord(writeVerbs):
		return policy.RiskWrite
	case startsWithReadVerb(name) && !hasAnyWord(conjunctions), h.ReadOnlyHint.Kind() == 't' && !hasAnyWord(ambiguousWriteWords):
		return policy.RiskRead
	default:
		return policy.RiskWrite
	}
}

// startsWithReadVerb returns true for list_files and files.list, and false for clear_list.
func startsWithReadVerb(name string) bool {
	words := splitWords(namespacePattern.ReplaceAllString(name, ""))
	return len(words) > 0 && slices.Contains(readVerbs, words[0])
}

func splitWords(name string) []string {
	words := wordPattern.FindAllString(acronymPattern.ReplaceAllString(name, "$1 $2"), -1)
	for i := range words {
		words[i] = strings.ToLower(words[i])
	}
	return words
}

// isHigherRisk reports whether a classified risk is higher than another.
func isHigherRisk(classified, other policy.Risk) bool {
	return classified.IsDestructive() && !other.IsDestructive() || classified.IsWrite() && !other.IsWrite()
}
