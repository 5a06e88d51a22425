package catalog

import (
	"encoding/json/v2"
	"net/url"
	"strings"

	"toolgate/internal/policy"
)

// providerLabels defines the default labels for one server of the gallery. It replaces classifyLabels.
type providerLabels struct {
	read, write           policy.Labels
	readRules, writeRules []labelRule // the first rule that matches replaces read or write
}

// labelRule gives labels to the tools whose name has one of words.
type labelRule struct {
	words  wordSet
	labels policy.Labels
}

// providerLabelsByHost is keyed by host, so that it also applies to a connection that was created by URL or from a file.
var providerLabelsByHost = map[string]*providerLabels{
	"docs.mcp.cloudflare.com": {},
	"learn.microsoft.com":     {},
	"mcp.context7.com":        {read: policy.UntrustedContent, write: policy.UntrustedContent}, // anyone can submit a library
	"api.githubcopilot.com": { // a repository may be public or private
		read: policy.PrivateData, write: policy.SendsOut,
		readRules: []labelRule{
			{newWordSet(`issue pull comment review discussion notification gist`), policy.UntrustedContent},
			{newWordSet(`me label tag branches`), 0},
		},
		writeRules: []labelRule{{newWordSet(`merge delete dismiss mark star unstar cancel rerun`), 0}},
	},
	"mcp.linear.app": { // integrations create issues and comments from customers' messages
		read:      policy.PrivateData,
		readRules: []labelRule{{newWordSet(`issue comment`), policy.UntrustedContent | policy.PrivateData}},
	},
	"mcp.notion.com": {read: policy.PrivateData, writeRules: []labelRule{{newWordSet(`search fetch get query`), policy.PrivateData}}},
	"mcp.stripe.com": {
		read:       policy.PrivateData,
		readRules:  []labelRule{{newWordSet(`documentation`), 0}},
		writeRules: []labelRule{{newWordSet(`invoice link send`), policy.SendsOut}},
	},
	"mcp.supabase.com": { // an application's users write its rows and its logs
		read:       policy.PrivateData,
		readRules:  []labelRule{{newWordSet(`docs`), 0}, {newWordSet(`sql log`), policy.UntrustedContent | policy.PrivateData}},
		writeRules: []labelRule{{newWordSet(`sql`), policy.UntrustedContent | policy.PrivateData}, {newWordSet(`deploy`), policy.SendsOut}},
	},
}

func findProviderLabels(c Connection) *providerLabels {
	var config struct {
		URL string `json:"url"`
	}
	if c.Transport != transportRemoteMCP || json.Unmarshal(c.Config, &config) != nil {
		return nil
	}
	serverURL, err := url.Parse(config.URL)
	if err != nil {
		return nil
	}
	return providerLabelsByHost[strings.ToLower(serverURL.Hostname())]
}

func (p *providerLabels) classifyTool(words []string, risk policy.Risk) policy.Labels {
	labels, rules := p.write, p.writeRules
	if risk.IsRead() {
		labels, rules = p.read, p.readRules
	}
	for _, rule := range rules {
		if rule.words.matchesAny(words...) {
			return rule.labels
		}
	}
	return labels
}
