package console

import (
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/jsonapi"
)

func TestDecodeFormProducesAPIRequestJSON(t *testing.T) {
	form, err := decodeForm(url.Values{
		"name": {" Notes "}, "blank": {" "}, "note:nullable": {""}, "on:json": {"false", "true"}, "_next": {"/"}, "none:list": {""},
		"selectors:json": {`{"actorType": "agent"}`}, "selectors.toolNames:lines": {"a,b\r\n\r\nc"}, "values[headers.X-Key]:secret": {" k "},
		"grants:rows": {"", `{"n": 1}`},
	})
	require.NoError(t, err)
	assert.JSONEq(t, `{"name": "Notes", "note": null, "on": true, "none": [], "selectors": {"actorType": "agent", "toolNames": ["a,b", "c"]},
		"values": {"headers.X-Key": " k "}, "grants": [{"n": 1}]}`, string(jsonapi.MustMarshal(form)))

	_, err = decodeForm(url.Values{"config:json": {`{"a": 1, "a": 2}`}})
	assert.ErrorContains(t, err, "config is not valid JSON")
}
