package e2e

import (
	"io"
	"net/http"
	"regexp"
	"testing"
	"unicode/utf16"

	"github.com/tidwall/gjson"
)

// newFakeSlack simulates a Slack incoming webhook. It rejects messages that exceed the documented Block Kit limits,
// and passes valid messages to next.
func newFakeSlack(t *testing.T, next http.HandlerFunc) *fakeUpstream {
	return newFakeUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		message := gjson.ParseBytes(body)
		switch blocks := message.Get("blocks").Array(); {
		case r.Header.Get("Content-Type") != "application/json" || !gjson.ValidBytes(body):
			respondAsSlack(http.StatusBadRequest, "invalid_payload")(w, r)
		case message.Get("text").Str == "" && len(blocks) == 0:
			respondAsSlack(http.StatusBadRequest, "no_text")(w, r)
		case !isValidBlockKit(blocks):
			respondAsSlack(http.StatusBadRequest, "invalid_blocks")(w, r)
		default:
			next(w, r)
		}
	})
}

func respondAsSlack(status int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if status == http.StatusTooManyRequests {
			w.Header().Set("Retry-After", "2")
		}
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}
}

func isValidBlockKit(blocks []gjson.Result) bool {
	isText := func(object gjson.Result, limit int) bool {
		length, kind := len(utf16.Encode([]rune(object.Get("text").Str))), object.Get("type").Str
		return length >= 1 && length <= limit && (kind == "plain_text" && !object.Get("verbatim").Exists() || kind == "mrkdwn" && !object.Get("emoji").Exists())
	}
	isValid := len(blocks) <= 50
	for _, block := range blocks {
		text, fields := block.Get("text"), block.Get("fields").Array()
		for _, field := range fields {
			isValid = isValid && isText(field, 2000)
		}
		switch block.Get("type").Str {
		case "header":
			isValid = isValid && isText(text, 150) && text.Get("type").Str == "plain_text"
		case "section":
			isValid = isValid && len(fields) <= 10 && (isText(text, 3000) || !text.Exists() && len(fields) > 0)
		default:
			isValid = false
		}
	}
	return isValid
}

// parseSlackMessage returns the text that Slack parses for formatting and mentions, and every <…> control sequence in body.
func parseSlackMessage(body string) (mrkdwnText string, controls []string) {
	mrkdwnText = gjson.Get(body, "text").Str + gjson.Get(body, `blocks.#(text.type=="mrkdwn")#.text.text`).
		Raw + gjson.Get(body, `blocks.#.fields.#(type=="mrkdwn")#.text`).Raw
	for _, text := range gjson.Get(body, `[text,blocks.#.text.text,blocks.#.fields.#.text]|@flatten:{"deep":true}`).Array() {
		controls = append(controls, regexp.MustCompile(`<[^>]*>?`).FindAllString(text.Str, -1)...)
	}
	return mrkdwnText, controls
}
