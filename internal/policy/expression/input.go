package expression

import (
	"encoding/json/jsontext"
	"time"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
)

// Input has the variables of one call. It caches the parsed arguments and each result, so it is not safe for concurrent use.
type Input struct {
	Arguments        jsontext.Value
	ArgumentsUnknown bool // set for a listing
	Caller           Caller
	Context          Context
	Tool             Tool
	Now              time.Time

	parsedArguments ref.Val
	results         map[*Program]result
}

// Caller is the variable caller. An absent ID is "".
type Caller struct {
	ActorType string   `cel:"actorType"`
	AgentID   string   `cel:"agentId"`
	UserID    string   `cel:"userId"`
	TokenID   string   `cel:"tokenId"`
	Groups    []string `cel:"groups"` // the names of the user's groups
}

// Context is the variable context. An absent ID is "".
type Context struct {
	ProjectID string `cel:"projectId"`
	RoutineID string `cel:"routineId"`
	IssueID   string `cel:"issueId"`
	GatewayID string `cel:"gatewayId"`
}

// Tool is the variable tool.
type Tool struct {
	Name           string `cel:"name"`
	ApplicationKey string `cel:"applicationKey"`
	ApplicationID  string `cel:"applicationId"`
	ConnectionID   string `cel:"connectionId"`
	CatalogEntryID string `cel:"catalogEntryId"`
	ProviderType   string `cel:"providerType"`
	RiskLevel      string `cel:"riskLevel"`
	IsWrite        bool   `cel:"isWrite"`
	IsDestructive  bool   `cel:"isDestructive"`
}

// ResolveName implements cel.Activation.
func (in *Input) ResolveName(name string) (any, bool) {
	switch name {
	case "args":
		return in.getArguments(), true
	case "caller":
		return &in.Caller, true
	case "context":
		return &in.Context, true
	case "tool":
		return &in.Tool, true
	case "now":
		return types.Timestamp{Time: in.Now.UTC()}, true
	}
	return nil, false
}

// Parent implements cel.Activation.
func (*Input) Parent() cel.Activation { return nil }

func (in *Input) getArguments() ref.Val {
	switch {
	case in.ArgumentsUnknown:
		return types.NewUnknown(0, nil)
	case in.parsedArguments == nil:
		in.parsedArguments = parseArguments(in.Arguments)
	}
	return in.parsedArguments
}
