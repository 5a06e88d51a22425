package mcpwire

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"slices"
	"sync"

	"toolgate/connectors"
	"toolgate/internal/platform/mcpproto"
)

// maxAwaitedCompletions bounds the URL elicitations of one session whose completion is relayed. The oldest is discarded.
const maxAwaitedCompletions = 64

// completionSet maps the ID of each relayed URL elicitation to its caller, who is notified at most once.
type completionSet struct {
	mu      sync.Mutex
	awaited []awaitedCompletion
}

type awaitedCompletion struct {
	id     string
	notify func()
}

func (s *completionSet) addRequest(elicitor connectors.Elicitor, request mcpproto.Elicitation) {
	if elicitor == nil || request.GetMode() != mcpproto.URLMode || request.ID == "" || len(request.ID) > connectors.MaxElicitationIDBytes {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.awaited = append(slices.DeleteFunc(s.awaited, func(other awaitedCompletion) bool { return other.id == request.ID }),
		awaitedCompletion{request.ID, elicitor.NewCompletionFunc(request.ID)})
	s.awaited = slices.Delete(s.awaited, 0, max(len(s.awaited)-maxAwaitedCompletions, 0))
}

// addError adds the elicitations of err, if it is mcpproto.CodeURLElicitationRequired.
func (s *completionSet) addError(elicitor connectors.Elicitor, err error) {
	var data struct {
		Elicitations []mcpproto.Elicitation `json:"elicitations"`
	}
	if rpcErr := AsRPCError(err); rpcErr != nil && rpcErr.Code == mcpproto.CodeURLElicitationRequired && json.Unmarshal(rpcErr.Data, &data) == nil {
		for _, request := range data.Elicitations[:min(len(data.Elicitations), maxOpenElicitations)] {
			s.addRequest(elicitor, request)
		}
	}
}

// notifyCaller handles the params of mcpproto.ElicitationCompleteMethod.
func (s *completionSet) notifyCaller(params jsontext.Value) {
	var completed mcpproto.Elicitation
	_ = json.Unmarshal(params, &completed) // an empty ID matches nothing
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := slices.IndexFunc(s.awaited, func(c awaitedCompletion) bool { return c.id == completed.ID }); i >= 0 {
		s.awaited[i].notify()
		s.awaited = slices.Delete(s.awaited, i, i+1)
	}
}
