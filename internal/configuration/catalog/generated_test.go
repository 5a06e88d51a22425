package catalog

import (
	"encoding/json/jsontext"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"toolgate/connectors"
)

func TestReviewedLegacyDefinitionIsRetained(t *testing.T) {
	parseTool := func(kind connectors.Kind, definition string) upstreamTool {
		return parseListing(kind, []jsontext.Value{jsontext.Value(definition)}, time.Time{}).tools[0]
	}
	generator, now := connectors.Kind{DocumentKey: "document"}, time.Now()
	const upgraded = `{"name":"a","description":"new","toolgate/legacy":{"name":"a","description":"old"}}`
	for reviewed, expected := range map[string][]string{
		`{"name":"a","description":"old"}`:   {statusActive, `{"name":"a","description":"old"}`},
		`{"name":"a","description":"new"}`:   {statusActive, `{"name":"a","description":"new"}`},
		`{"name":"a","description":"other"}`: {statusQuarantined, `{"name":"a","description":"other"}`},
	} {
		e := newEntry(Connection{}, parseTool(generator, reviewed), now)
		e.applyUpstreamVersion(parseTool(generator, upgraded).selectVersion(e), now)
		assert.Equal(t, expected[0], e.Status)
		assert.JSONEq(t, expected[1], string(e.Definition))
	}
	assert.Nil(t, parseTool(connectors.Kind{IsMCP: true}, upgraded).legacy)
}
