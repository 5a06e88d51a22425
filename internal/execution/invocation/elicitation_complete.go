package invocation

import (
	"encoding/base64"

	"toolgate/internal/access"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/pubsub"
)

const maxBufferedCompletions = 16

// getCompletionKey returns the pubsub key for the completions that a token receives after their call.
func getCompletionKey(tokenID ids.UUID) string { return "elicitations/" + string(tokenID) }

func getCompletionAAD(tokenID ids.UUID) string { return string(tokenID) + "/elicitation-complete" }

// NewCompletionFunc publishes to the call's handles while it is being sent, and to WatchCompletions afterwards.
func (el *elicitor) NewCompletionFunc(elicitationID string) func() {
	hub, isCallDone, invocationID, tokenID := el.hub, el.timeout.Done(), el.inv.ID, el.inv.TokenID // the function must not retain el's secrets
	event := base64.RawURLEncoding.EncodeToString(el.keys.Seal(getCompletionAAD(tokenID), []byte(el.scrubber.ScrubText(elicitationID))))
	return func() {
		key := getProgressKey(invocationID)
		select {
		case <-isCallDone:
			key = getCompletionKey(tokenID)
		default:
		}
		hub.PublishLocal(key, event)
		hub.PublishRemote(key, event)
	}
}

// WatchCompletions subscribes to the URL elicitations of actor that complete after their call. ParseCompletion decodes each event.
func (s *Submitter) WatchCompletions(actor access.Actor) *pubsub.Watcher {
	return s.hub.WatchBuffered(maxBufferedCompletions, getCompletionKey(actor.TokenID))
}

// ParseCompletion returns the ID of the URL elicitation that event reports to tokenID, or "" for any other event.
func (s *Submitter) ParseCompletion(tokenID ids.UUID, event any) (elicitationID string) {
	encoded, _ := event.(string)
	sealed, _ := base64.RawURLEncoding.DecodeString(encoded)
	plaintext, _ := s.keys.Unseal(getCompletionAAD(tokenID), sealed) // fails if either previous step did
	return string(plaintext)
}
