package reporting

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/apierror"
)

func FuzzCursor(f *testing.F) {
	f.Add(formatCursor(42), int64(math.MaxInt64))
	f.Add(formatCursor(42)+"\n", int64(1))
	f.Add("YmVmb3JlOiswNw", int64(0)) // before:+07
	f.Add("NDI", int64(-1))           // 42
	f.Add("%", int64(7))
	f.Fuzz(func(t *testing.T, cursor string, seq int64) {
		before, err := parseCursor(formatCursor(seq))
		require.NoError(t, err)
		require.Equal(t, seq, before)

		if before, err = parseCursor(cursor); err != nil {
			require.Equal(t, apierror.KindInvalid, apierror.From(err).Kind)
		} else if cursor != "" {
			require.Equal(t, cursor, formatCursor(before), "only the canonical encoding is accepted")
		}
	})
}
