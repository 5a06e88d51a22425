package db

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOpenErrorOmitsMalformedURL(t *testing.T) {
	for _, url := range []string{"postgres://user:a@b canary@db.example:port/ledger", "password=a canary"} {
		_, err := Open(t.Context(), url)
		assert.Equal(t, ErrInvalidURL, err)
	}
}
