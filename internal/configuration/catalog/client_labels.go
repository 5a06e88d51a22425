package catalog

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"regexp"
	"slices"
	"strings"

	"toolgate/connectors"
	"toolgate/internal/policy"
	"toolgate/internal/policy/shellscript"
)

// clientToolLabels are the default labels of a coding agent's own tools.
var clientToolLabels = map[string]policy.Labels{
	connectors.ClientShell:     policy.PrivateData,
	connectors.ClientReadFile:  policy.PrivateData,
	connectors.ClientWebFetch:  policy.UntrustedContent | policy.SendsOut,
	connectors.ClientWebSearch: policy.UntrustedContent,
	connectors.ClientMCP:       policy.UntrustedContent | policy.SendsOut,
	connectors.ClientOther:     policy.SendsOut,
}

var (
	networkPrograms = newWordSet(`curl wget http https xh ssh scp sftp ftp nc ncat netcat socat telnet`)
	senderPrograms  = newWordSet(`mail sendmail dig nslookup`)
	// forgeReads and forgeWrites are the second operands of gh and glab, as in gh pr view.
	forgeReads  = newWordSet(`view list diff checks status watch checkout`)
	forgeWrites = newWordSet(`create comment edit close merge ready reopen review rerun`)
	// curlValueOptions have a value that is not a host.
	curlValueOptions = newWordSet(`-o --output -d --data --data-raw --data-binary --json -F --form -H --header -b -c -u -w`)
	// loopbackPattern matches a loopback URL, and remotePattern an argument that may name any other host.
	loopbackPattern = regexp.MustCompile(`^(https?://)?(localhost|0\.0\.0\.0|127\.0\.0\.1|\[::1\])(:\d+)?(/|$)`)
	remotePattern   = regexp.MustCompile(`[$\x60{]|^\S*://|^[\w:@.-]+\.\w+([:/?]|$)`)
)

// GetCallLabels returns the labels of one call to t. They differ from GetLabels only for a coding agent's shell command that uses the network,
// because giving those labels to every command would make each build require approval after one web search.
func (t *Tool) GetCallLabels(arguments jsontext.Value) policy.Labels {
	labels := t.GetLabels()
	if !t.Connection.Kind.RunsInClient || t.Name != connectors.ClientShell || t.labelsOverride != nil {
		return labels
	}
	var parsed connectors.ClientArguments
	if json.Unmarshal(arguments, &parsed) != nil || parsed.Command == nil {
		return labels
	}
	return labels | classifyScript(*parsed.Command)
}

// classifyScript returns the labels of the commands of script that use the network.
func classifyScript(script string) (labels policy.Labels) {
	commands, err := shellscript.ListCommands(script)
	if err != nil {
		return policy.SendsOut
	}
	for _, command := range commands {
		switch program := command.Program; {
		case program == "curl" && isLoopbackRequest(command):
		case program == "gh", program == "glab":
			labels |= classifyForgeCommand(command)
		case slices.Contains(networkPrograms, program), program == "rsync" && strings.Contains(strings.Join(command.Operands, " "), ":"):
			labels |= policy.UntrustedContent | policy.SendsOut
		case slices.Contains(senderPrograms, program), program == "git" && slices.Contains(command.Operands, "push") && command.Operands[0] != "stash":
			labels |= policy.SendsOut
		}
	}
	return labels
}

// classifyForgeCommand separates the reads of gh and glab from their writes, so that one read does not make the next require approval.
func classifyForgeCommand(command shellscript.Command) policy.Labels {
	mayNameHost := func(argument string) bool {
		return strings.Count(argument, "/") > 1 && !strings.HasPrefix(argument, "https://github.com/")
	}
	switch operands := command.Operands; {
	case len(operands) < 2 || operands[0] == "api":
	case slices.Contains(forgeWrites, operands[1]):
		return policy.SendsOut
	case slices.Contains(forgeReads, operands[1]) && len(command.Env) == 0 && !slices.ContainsFunc(command.Args, mayNameHost):
		return policy.UntrustedContent
	}
	return policy.UntrustedContent | policy.SendsOut
}

func isLoopbackRequest(command shellscript.Command) (isLoopback bool) {
	for index, argument := range command.Args {
		switch {
		case index > 0 && slices.Contains(curlValueOptions, command.Args[index-1]):
		case loopbackPattern.MatchString(argument):
			isLoopback = true
		case remotePattern.MatchString(argument):
			return false
		}
	}
	return isLoopback
}
