package jsonapi

import (
	"bytes"
	"encoding/json/jsontext"
	"testing"

	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/apierror"
)

// measureDepth returns the maximum depth that a decoder reaches before the first syntax error.
func measureDepth(data []byte) (maxDepth int) {
	for dec := jsontext.NewDecoder(bytes.NewReader(data)); ; maxDepth = max(maxDepth, dec.StackDepth()) {
		if _, err := dec.ReadToken(); err != nil {
			return maxDepth
		}
	}
}

func FuzzCheckDepth(f *testing.F) {
	for _, seed := range []string{`[[[]]]`, `[[[[]]]]`, `{"a":{"b":[{}]}}`, `[[],[],[],[[]]]`, `["[[[[\"[[[["]`, `["\\",[[[1]]]]`, `[[[[`, `[] [[[[]]]]`, `]]]][[[[`, ``} {
		f.Add([]byte(seed), uint8(3))
	}
	f.Fuzz(func(t *testing.T, data []byte, limit uint8) {
		err := CheckDepth(data, int(limit))
		switch tooDeep := measureDepth(data) > int(limit); {
		case !jsontext.Value(data).IsValid():
			require.True(t, err != nil || !tooDeep, "invalid JSON that exceeds the limit must be rejected before decoding")
		case tooDeep:
			require.Equal(t, "json_too_deep", apierror.From(err).Code)
		default:
			require.NoError(t, err)
		}
	})
}
