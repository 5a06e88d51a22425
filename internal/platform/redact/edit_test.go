package redact

import (
	"encoding/json/jsontext"
	"testing"

	"github.com/stretchr/testify/assert"

	"toolgate/internal/platform/jsonapi"
)

func TestUnmaskRestoresMaskedValuesOrFails(t *testing.T) {
	const accounts = `{"a":[{"n":1,"token":"one"},{"n":2,"token":"two"}]}`
	for _, c := range []struct{ actual, edited, expected string }{
		{`{"n":1,"password":{"x":1}}`, `{"password":"[REDACTED]","n":9007199254740993}`, `{"password":{"x":1},"n":9007199254740993}`},
		{`{"password":"old"}`, `{"password":"new"}`, `{"password":"new"}`},
		{`{"text":"a [REDACTED] word"}`, `{"text":"the [REDACTED] word"}`, `{"text":"the [REDACTED] word"}`},
		{accounts, `{"a":[{"n":1,"token":"[REDACTED]"},{"n":3,"token":"[REDACTED]"}]}`, `{"a":[{"n":1,"token":"one"},{"n":3,"token":"two"}]}`},
		{accounts, `{"a":[{"n":2,"token":"[REDACTED]"}]}`, ""},
		{accounts, `{"a":[{"n":2,"token":"[REDACTED]"},{"n":1,"token":"[REDACTED]"}]}`, ""},
		{`{"password":"old"}`, `{"moved":"\u005bREDACTED]"}`, ""},
		{`{"password":"old"}`, `{"password":{"x":"[REDACTED]"}}`, ""},
		{`{"password":"old"}`, `{"[REDACTED]":1}`, ""},
		{`{"u":"https://example.com/a?token=abcdefgh1234"}`, `{"u":"https://example.com/b?token=[REDACTED]"}`, ""},
	} {
		unmasked, err := Unmask(jsontext.Value(c.edited), jsontext.Value(c.actual))
		assert.Equal(t, c.expected, string(unmasked), c.edited)
		assert.Equal(t, c.expected == "", err != nil, c.edited)
	}
}

func TestDiffMasksChangedSecrets(t *testing.T) {
	before, after := jsontext.Value(`{"auth":{"k":"first"},"gone":1,"list":[1,2],"same":{}}`), jsontext.Value(`{"auth":{"k":"second"},"list":[1,3],"new":null,"same":{}}`)
	assert.JSONEq(t, `[{"path":"auth","from":"[REDACTED]","to":"[REDACTED]"},{"path":"gone","from":1},{"path":"list[1]","from":2,"to":3},{"path":"new","to":null}]`,
		string(jsonapi.MustMarshal(Diff(before, after))))
	assert.Equal(t, []string{"second"}, ExtractNewSecrets(before, jsontext.Value(`{"auth":"first","pwd":"second"}`)))
}
