package dataflow

import (
	"encoding/json/jsontext"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"toolgate/internal/platform/jsonapi"
)

var addressesByDocument = map[string][]address{
	`{"count": 1, "text": "an @mention, and a@b"}`:                       nil,
	`"Write to <Ann@Example.COM>, or mailto:bob@example.org?subject=x."`: {{kindEmail, "ann@example.com"}, {kindEmail, "bob@example.org"}},
	`{"ann\u0040example.com": true}`:                                     {{kindEmail, "ann@example.com"}},
	`{"text": "{\"body\": \"To\\nann@example.com\"}"}`:                   {{kindEmail, "ann@example.com"}},
	`["![](HTTPS:\/\/Example.com:8443\/a\/%zz?d=1#b)"]`:                  {{kindURL, "example.com/a/%zz"}, {kindHost, "example.com"}},
	`"See https://example.org@example.com/."`:                            {{kindURL, "example.com"}, {kindHost, "example.com"}},
}

func TestExtractAddresses(t *testing.T) {
	for document, expected := range addressesByDocument {
		assert.Equal(t, expected, extractAddresses(jsontext.Value(document)), document)
	}
}

func TestExtractAddressesIsBounded(t *testing.T) {
	var text strings.Builder
	for i := range 2 * maxAddresses {
		fmt.Fprintf(&text, "user%d@example.com ", i)
	}
	assert.Len(t, extractAddresses(jsonapi.MustMarshal(text.String())), maxAddresses)
	assert.Empty(t, extractAddresses(jsonapi.MustMarshal([]string{strings.Repeat("a", maxScannedBytes), "ann@example.com"})))
}

func FuzzExtractAddresses(f *testing.F) {
	for document := range addressesByDocument {
		f.Add(document)
	}
	f.Fuzz(func(t *testing.T, text string) {
		assert.LessOrEqual(t, len(extractAddresses(jsontext.Value(text))), maxAddresses)
		document, err := jsonapi.Marshal([]string{"ann@example.com", text})
		if err == nil {
			assert.Contains(t, extractAddresses(document), address{kindEmail, "ann@example.com"})
		}
	})
}
