package catalog

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"slices"
	"strings"

	"toolgate/connectors"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// wordSet is a list of lower-case words, as splitWords returns them.
type wordSet []string

func newWordSet(words string) wordSet { return strings.Fields(words) }

// matchesAny reports whether one of words, or its form without a final s, is in the set.
func (s wordSet) matchesAny(words ...string) bool {
	return slices.ContainsFunc(words, func(word string) bool {
		return slices.Contains(s, word) || slices.Contains(s, strings.TrimSuffix(word, "s"))
	})
}

// The words of a tool's name that select its default labels.
var (
	correspondenceWords = newWordSet(`email mail gmail inbox message thread ticket`)
	publicContentWords  = newWordSet(`issue comment review discussion feed tweet post news`)
	webWords            = newWordSet(`web webpage browse browser scrape crawl http curl`)
	privateDataWords    = newWordSet(`file document drive customer contact calendar secret`)
	queryWords          = newWordSet(`sql query`)
	shellWords          = newWordSet(`shell bash command terminal`)
	sendWords           = newWordSet(`send post publish share reply forward invite tweet upload push notify comment gist`)
	relocationWords     = newWordSet(`move copy rename convert`) // their argument "to" is not a recipient
)

// The last word of an argument's name.
var (
	urlArgumentWords       = newWordSet(`url uri href endpoint`)
	recipientArgumentWords = newWordSet(`to cc bcc recipient attendee invitee`)
)

// labelContext has the attributes of a connection that the default labels of its entries depend on.
type labelContext struct {
	transport     string
	hasCredential bool
	provider      *providerLabels // nil unless the connection's server is in the gallery
}

func newLabelContext(c Connection) labelContext {
	return labelContext{
		transport: c.Transport, provider: findProviderLabels(c),
		hasCredential: c.AuthKind != "none" || c.CredentialPolicy != policyShared || len(c.CredentialRefs)+len(c.CredentialSecretRefs) > 0,
	}
}

// getLabels returns override if it is set, and otherwise the default labels of the entry. They are not part of its version hash.
func (c labelContext) getLabels(name string, risk policy.Risk, rawDefinition jsontext.Value, override *policy.Labels) policy.Labels {
	switch kind := connectors.GetEntryKind(name); {
	case override != nil:
		return *override
	case kind == connectors.InstructionsEntry, c.transport == transportBuiltIn:
		return 0
	case c.transport == connectors.ClientTransport:
		return clientToolLabels[name]
	case c.provider != nil:
		return c.provider.classifyTool(splitWords(name), risk)
	case kind == connectors.PromptEntry && hasURLArgument(rawDefinition): // the server may fetch the URL
		return policy.UntrustedContent | policy.SendsOut
	case kind != connectors.ToolEntry:
		return policy.PrivateData
	case c.transport == transportHTTP && !risk.IsRead():
		return policy.SendsOut
	case c.transport == transportHTTP && c.hasCredential:
		return policy.PrivateData | policy.SendsOut
	}
	labels := classifyLabels(splitWords(name), risk, parseDefinition(rawDefinition))
	if c.transport == transportOpenAPI && !c.hasCredential && risk.IsRead() { // anyone can read the same data
		return labels&policy.SendsOut | policy.UntrustedContent
	}
	return labels
}

// classifyLabels derives labels from a tool's annotations, the words of its name, and its arguments.
func classifyLabels(words []string, risk policy.Risk, d definition) (labels policy.Labels) {
	var hints struct {
		OpenWorldHint jsontext.Value `json:"openWorldHint"`
		ReadOnlyHint  jsontext.Value `json:"readOnlyHint"`
	}
	_ = json.Unmarshal(d.Annotations, &hints) // missing or malformed annotations leave the hint empty
	isOpenWorld, isClosedWorld := hints.OpenWorldHint.Kind() == 't', hints.OpenWorldHint.Kind() == 'f'
	hasURL, hasRecipient := findDestinationArguments(d.InputSchema)
	add := func(condition bool, added policy.Labels) {
		if condition {
			labels |= added
		}
	}
	hasURL = hasURL && !isClosedWorld
	add(hasURL, policy.SendsOut)
	add(webWords.matchesAny(words...), policy.UntrustedContent)
	if risk.IsRead() || hints.ReadOnlyHint.Kind() != 'f' && hasOnlyReadVerb(words) {
		add(hasURL || isOpenWorld || publicContentWords.matchesAny(words...), policy.UntrustedContent)
		add(correspondenceWords.matchesAny(words...), policy.UntrustedContent|policy.PrivateData)
		add(!labels.Contains(policy.UntrustedContent) || !hasURL && privateDataWords.matchesAny(words...), policy.PrivateData)
		return labels
	}
	add(isOpenWorld || hasRecipient && !relocationWords.matchesAny(words...), policy.SendsOut)
	add(sendWords.matchesAny(words...) && !wordSet(destructiveVerbs).matchesAny(words...), policy.SendsOut)
	add(queryWords.matchesAny(words...), policy.PrivateData)
	add(shellWords.matchesAny(words...), policy.PrivateData|policy.SendsOut)
	return labels
}

// hasOnlyReadVerb reports whether a name such as slack_get_users describes a read. Its risk is write, because it does not start with the verb.
func hasOnlyReadVerb(words []string) bool {
	index := slices.IndexFunc(words, func(word string) bool { return slices.Contains(readVerbs, word) })
	return index >= 0 && !sendWords.matchesAny(words[:index]...) &&
		!wordSet(slices.Concat(writeVerbs, destructiveVerbs, ambiguousWriteWords, conjunctions)).matchesAny(words...)
}

func hasURLArgument(rawDefinition jsontext.Value) bool {
	hasURL, _ := findDestinationArguments(parseDefinition(rawDefinition).InputSchema)
	return hasURL
}

// findDestinationArguments reports whether schema declares, at any depth, a URL or a recipient that is not limited to fixed values.
func findDestinationArguments(schema jsontext.Value) (hasURL, hasRecipient bool) {
	decoder := jsontext.NewDecoder(bytes.NewReader(schema))
	var keys []string // the latest key at each depth; empty for an array
	for {
		token, err := decoder.ReadToken()
		if err != nil {
			return hasURL, hasRecipient
		}
		depth := decoder.StackDepth()
		if container, length := decoder.StackIndex(depth); token.Kind() != '"' || container != '{' || length%2 == 0 {
			continue
		}
		key := token.String()
		keys = append(append(keys, make([]string, max(depth-len(keys), 0))...)[:depth-1], key)
		isProperty := depth > 1 && keys[depth-2] == "properties"
		var lastWord string
		if words := splitWords(key); isProperty && len(words) > 0 {
			lastWord = words[len(words)-1]
		}
		switch isURL := urlArgumentWords.matchesAny(lastWord) || isProperty && strings.HasSuffix(key, "URLs"); {
		case isURL || recipientArgumentWords.matchesAny(lastWord):
			property, _ := decoder.ReadValue() // an error also ends the loop
			if !hasFixedValues(property) {
				hasURL, hasRecipient = hasURL || isURL, hasRecipient || !isURL
			}
		case key == "format" && !isProperty && decoder.PeekKind() == '"':
			format, _ := decoder.ReadValue()
			hasURL = hasURL || urlArgumentWords.matchesAny(jsonapi.GetString(format))
		}
	}
}

func hasFixedValues(schema jsontext.Value) bool {
	var keywords struct {
		Enum  jsontext.Value `json:"enum"`
		Const jsontext.Value `json:"const"`
	}
	_ = json.Unmarshal(schema, &keywords) // a boolean schema has neither keyword
	return keywords.Enum != nil || keywords.Const != nil
}

// GetLabels returns the tool's data-flow labels. It derives them on first use, so that loading a catalog parses no schema.
func (t *Tool) GetLabels() policy.Labels {
	t.labelsOnce.Do(func() {
		t.labels = t.Connection.labelContext.getLabels(t.Name, t.Risk, t.Definition, t.labelsOverride)
	})
	return t.labels
}

// BuildDataFlow returns the input of the data-flow rules for a call to t by a caller that holds heldLabels.
func (t *Tool) BuildDataFlow(arguments jsontext.Value, heldLabels policy.Labels) policy.DataFlow {
	return policy.DataFlow{ToolLabels: t.GetCallLabels(arguments), HeldLabels: heldLabels, ConnectionMode: t.Connection.DataFlow}
}

// noLabelsName is the only item of an override without labels, because an empty list removes the override.
const noLabelsName = "none"

func parseLabelsOverride(names []string) *policy.Labels {
	if len(names) == 0 {
		return nil
	}
	return new(policy.ParseLabels(names))
}

func formatLabelsOverride(override *policy.Labels) []string {
	switch {
	case override == nil:
		return nil
	case *override == 0:
		return []string{noLabelsName}
	}
	return override.ListNames()
}
