package redact

import (
	"encoding/base64"
	"encoding/json/jsontext"
	"fmt"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const canary = `n0 "pe"/+é?>>>~😀%41`

func TestScrubberRemovesEveryEncoding(t *testing.T) {
	s := NewScrubber([]string{canary, ""})
	inner := func(text string) string { q := quoteJSON(text); return q[1 : len(q)-1] }
	standard := base64.StdEncoding.EncodeToString([]byte(canary))
	for _, form := range []string{
		canary, url.QueryEscape(canary), url.PathEscape(canary), strings.ToLower(url.QueryEscape(canary)),
		url.QueryEscape(url.QueryEscape(canary)), inner(canary), inner(inner(canary)),
		`\u006e0 \u0022pe\"\/+\u00E9?\u003e>>~\ud83d\ude00%41`, standard, url.QueryEscape(standard),
	} {
		assert.Equal(t, "<[REDACTED]>", s.ScrubText("<"+form+">"), form)
		assert.Equal(t, `{ "a" : "\u00e9[REDACTED]\/", "n":1.50 }`,
			string(s.ScrubJSON(jsontext.Value(`{ "a" : "\u00e9`+inner(form)+`\/", "n":1.50 }`))), form)
	}
	for _, encoding := range []*base64.Encoding{base64.StdEncoding, base64.RawURLEncoding} {
		for _, user := range []string{"a:", "ab:", "abc:"} {
			encoded := encoding.EncodeToString([]byte(user + canary + "!"))
			assert.Regexp(t, `^.{3,6}\[REDACTED\].{1,5}$`, s.ScrubText(encoded))
		}
	}
}

func TestScrubberProducesValidJSON(t *testing.T) {
	s := NewScrubber([]string{"123456", "nabcdef", "pasted-key\n"})
	for v, expected := range map[string]string{
		`{"123456":1,"nabcdef":{"123456":91234567}}`: `{"[REDACTED]":1,"[REDACTED]#2":{"[REDACTED]":"9[REDACTED]7"}}`,
		`["x\nabcdef", "pasted-key"]`:                `["x[REDACTED]", "[REDACTED]"]`,
		`123456`:                                     `"[REDACTED]"`,
		`{oops 123456`:                               `"{oops [REDACTED]"`,
	} {
		assert.Equal(t, expected, string(s.ScrubJSON(jsontext.Value(v))))
	}
}

func TestScrubberReturnsInputWithoutSecretsUnchanged(t *testing.T) {
	v := jsontext.Value(` {"password": "sk-0123456789abcdef\n%20"} `)
	for _, s := range []*Scrubber{nil, NewScrubber(nil), NewScrubber([]string{canary})} {
		assert.Same(t, &v[0], &s.ScrubJSON(v)[0])
		assert.Equal(t, string(v), s.ScrubText(string(v)))
	}
}

func FuzzScrubber(f *testing.F) {
	f.Add(`a\`, `zq"zq\zq`, `%`)
	f.Add("\n", "u00e9zq", "é")
	f.Fuzz(func(t *testing.T, before, secret, after string) {
		secret = "zq" + strings.ToValidUTF8(secret, "") + "zq"
		text := quoteJSON(before + secret + after)
		scrubbed := NewScrubber([]string{secret}).ScrubJSON(fmt.Appendf(nil, `{%s:%s}`, text, quoteJSON(text)))
		require.True(t, scrubbed.IsValid(), "%s", scrubbed)
		if !strings.ContainsAny(secret, `[]":`) {
			require.NotContains(t, string(scrubbed), secret)
		}
	})
}
