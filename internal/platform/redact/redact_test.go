package redact

import (
	"encoding/json/jsontext"
	"fmt"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func quoteJSON(s string) string { return string(appendQuoted(nil, s)) }

func TestIsSecretKey(t *testing.T) {
	for _, name := range strings.Fields(`password accessToken authToken passwd credentials X-Api-Key apikey API_KEY JWTToken
		client_secret Authorization Set-Cookie privateKey refresh_tokens auth X-Auth db.pwd password2 user[password] AUTHTOKEN`) {
		assert.True(t, IsSecretKey(name), name)
	}
	for _, name := range strings.Fields(`secretId tokenId tokenIDs tokenPrefix credentialPolicy credentialRefs max_tokens
		credentialSecretRefs author authKind authConfig secretary tokenizer key idempotencyKey passenger token_type 42`) {
		assert.False(t, IsSecretKey(name), name)
	}
}

func TestSummarize(t *testing.T) {
	v := jsontext.Value(`{"a": {"b":[{"accessToken":"x"},1]}, "order":4611686018427387907, "v":"1.2.3", "host":"www.example.com",
		"note":"use ghp_0123456789abcdef now", "secret":true, "nul":"\u0000", "slug":"task-management-system"}`)
	assert.Equal(t, Summary{
		Summary: `{"a":{"b":[{"accessToken":"[REDACTED]"},1]},"order":4611686018427387907,"v":"1.2.3","host":"www.example.com",` +
			`"note":"[REDACTED]","secret":true,"nul":"�","slug":"task-management-system"}`,
		SHA256: "hash", SizeBytes: len(v), RedactedFields: []string{"a.b[0].accessToken", "note"},
	}, Summarize(v, "hash"))
	assert.Equal(t, []string{"$"}, Summarize(jsontext.Value(`"Bearer 0123456789ab"`), "").RedactedFields)
	assert.Equal(t, `"[REDACTED]"`, Summarize(jsontext.Value(`{"password" "x"}`), "").Summary)
}

func TestRedactionMasksSecretsInsideStrings(t *testing.T) {
	for text, expected := range map[string]string{
		`https://h/p?a=1&password=hunter2&b=2`:   `https://h/p?a=1&password=[REDACTED]&b=2`,
		`postgres://app:hunter2@db/x`:            `postgres://[REDACTED]:[REDACTED]@db/x`,
		`user%5Bpassword%5D=hunter2&x=1`:         `user%5Bpassword%5D=[REDACTED]&x=1`,
		`{"apiKey": "hunter2\" x", "a":1}`:       `{"apiKey": "[REDACTED]", "a":1}`,
		`{"b":"{\"token\":\"hunter2\"}"}`:        `{"b":"{\"token\":\"[REDACTED]\"}"}`,
		`{"credentials":{"p":"}hunter2"},"a":1}`: `{"credentials":[REDACTED],"a":1}`,
		`next=%2Fin%3Ftoken%3Dhunter2`:           `next=%2Fin%3Ftoken%3D[REDACTED]`,
		"Authorization: Token hunter2\nA: b":     "Authorization: Token [REDACTED]\nA: b",
		"Cookie: a=b; c=hunter2\nA: b":           "Cookie: [REDACTED]\nA: b",
	} {
		v := jsontext.Value(quoteJSON(text))
		masked, fields := Mask(v)
		assert.Equal(t, expected, RedactText(text))
		assert.Equal(t, quoteJSON(expected), string(masked))
		assert.Equal(t, []string{"$"}, fields)
		assert.Equal(t, quoteJSON(expected), Summarize(v, "").Summary)
	}
}

func TestRedactionMasksGatewayTokenWithAnyPrefix(t *testing.T) {
	const id, random = "_0194f3a2-7b1c-7def-8a00-0123456789ab", ".Zm9v-_0123456789abcdefghijklmnopqrstuvwxyzA"
	for _, prefix := range []string{"pcgw", "ab", "acme2", "abcdefghijklmnop"} {
		assert.Equal(t, "use [REDACTED] now", RedactText("use "+prefix+id+random+" now"))
		assert.Equal(t, `["[REDACTED]"]`, string(RedactJSON(jsontext.Value(`["`+prefix+id+random+`"]`))))
	}
	assert.Equal(t, "report"+id+".pdf", RedactText("report"+id+".pdf"))
}

func TestRedactionAppliesSizeLimits(t *testing.T) {
	long := jsontext.Value(quoteJSON(strings.Repeat("é", 50_000)))
	assert.Equal(t, quoteJSON(strings.Repeat("é", 500)+truncationMarker), string(RedactJSON(long)))
	list := jsontext.Value("[" + strings.Repeat("1,", 99) + "1]")
	assert.Equal(t, "["+strings.Repeat("1,", 50)+quoteJSON(truncationMarker)+"]", string(RedactJSON(list)))
	for _, v := range []jsontext.Value{long, list} {
		masked, fields := Mask(v)
		assert.Equal(t, v, masked)
		assert.Empty(t, fields)
	}

	wide := Summarize(jsontext.Value(`{"password":"x","a":[`+strings.Repeat(string(long)+",", 40)+`this is never read`), "")
	assert.Equal(t, 4000+len(truncationMarker), utf8.RuneCountInString(wide.Summary))
	assert.Equal(t, []string{"password"}, wide.RedactedFields)

	secretAtLimit := jsontext.Value(quoteJSON(strings.Repeat(" ", 485) + "x://u:hunter2hunter2hunter2@h"))
	assert.NotContains(t, string(RedactJSON(secretAtLimit)), "hunt")
}

func TestExtractSecrets(t *testing.T) {
	assert.ElementsMatch(t, []string{"hunter2", "123456", "a%20b+c", "a b c", "Bearer 0123456789ab", "0123456789ab"},
		ExtractSecrets(jsontext.Value(`{"credentials":{"name":"hunter2","n":[123456,"x"]},"url":"/?token=a%20b+c","auth":"Bearer 0123456789ab"}`)))
	longText := strings.Repeat("some words ", 10_000) + "pwd=hunter2 and sk-0123456789ab"
	assert.ElementsMatch(t, []string{"hunter2", "sk-0123456789ab"}, ExtractSecrets(jsontext.Value(quoteJSON(longText))))
	var manySecrets strings.Builder
	for i := range 1000 {
		fmt.Fprintf(&manySecrets, "token=value%d&", i)
	}
	assert.Len(t, ExtractSecrets(jsontext.Value(quoteJSON(manySecrets.String()))), maxSecrets)
}

func FuzzRedactionProducesValidJSON(f *testing.F) {
	f.Add(`{"sk-0123456789abc":1,"sk-0123456789abd":2,"[REDACTED]":{"a\u0000":1,"a\ufffd":2}}`)
	f.Add(`["token=%ff\\u12", "a://:@", {"password":[{}]}, "pwd:'\\"]`)
	f.Fuzz(func(t *testing.T, text string) {
		v := jsontext.Value(text)
		summary := Summarize(v, "").Summary + RedactText(text)
		require.True(t, utf8.ValidString(summary))
		require.NotContains(t, summary, "\x00")
		if v.IsValid() {
			masked, _ := Mask(v)
			require.True(t, masked.IsValid(), "%s", masked)
			require.True(t, RedactJSON(v).IsValid(), "%s", RedactJSON(v))
			require.True(t, NewScrubber(ExtractSecrets(v)).ScrubJSON(v).IsValid())
		}
	})
}

func BenchmarkRedaction(b *testing.B) {
	row := `{"id":4611686018427387907,"title":"A page about \"things\"","url":"https://example.com/a?b=c%20d"}`
	scrubber := NewScrubber([]string{"canary-0123456789abcdef"})
	for name, v := range map[string]jsontext.Value{
		"small":  jsontext.Value(row),
		"rows":   jsontext.Value("[" + strings.Repeat(row+",", 5<<20/len(row)) + "1]"),
		"string": jsontext.Value(quoteJSON(strings.Repeat("some words\n", 5<<20/12))),
		"prose":  jsontext.Value(`{"text":"` + strings.Repeat("The report lists each open order. ", 5<<20/34) + `"}`),
	} {
		for operation, run := range map[string]func(){
			"summarize": func() { Summarize(v, "") },
			"secrets":   func() { ExtractSecrets(v) },
			"scrub":     func() { scrubber.ScrubJSON(v) },
		} {
			b.Run(operation+"/"+name, func(b *testing.B) {
				b.SetBytes(int64(len(v)))
				for b.Loop() {
					run()
				}
			})
		}
	}
}

func TestMaskQueryCredentials(t *testing.T) {
	assert.Equal(t, "GET https://a.example/mcp?region=eu&key=[REDACTED]&sig=[REDACTED] failed",
		MaskQueryCredentials("GET https://a.example/mcp?region=eu&key=abc&sig=d%2Fe failed"))
}
