package sheets

import (
	"encoding/json/jsontext"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOnlyAppendIsListedAsNonDestructive(t *testing.T) {
	u := &upstream{}
	assert.Contains(t, string(u.FormatListing(jsontext.Value(appendTool))), `"destructiveHint": false`)
	listedUpdate := string(u.FormatListing(jsontext.Value(updateTool)))
	assert.NotContains(t, listedUpdate, "destructiveHint")
	assert.Contains(t, listedUpdate, `"idempotentHint":true`)
}
