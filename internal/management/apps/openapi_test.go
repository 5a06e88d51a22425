package apps

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestIsUserAndPassword(t *testing.T) {
	for token, expected := range map[string]bool{
		"user:secret":            true,
		"dXNlcjpzZWNyZXQ=":       true,
		"Basic dXNlcjpzZWNyZXQ=": true,
		"c2VjcmV0":               false, // "secret"
		"dXNlcjpzZWNyZXQ-key":    false, // only a prefix decodes
		"Ov8AgPr7":               false, // decodes to a colon and binary data
		"OgECAwQF":               false, // decodes to a colon and control characters
	} {
		assert.Equal(t, expected, isUserAndPassword(token), token)
	}
}
