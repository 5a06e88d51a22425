package ids

import (
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// Parse also validates the pagination cursor of every configuration list.
func FuzzParse(f *testing.F) {
	const id = "0190C0DE-abcd-7000-8000-000000000001"
	for _, seed := range []string{id, "{" + id + "}", "urn:uuid:" + id, strings.ReplaceAll(id, "-", ""), id[:35] + "g", id[:35] + "\x00", ""} {
		f.Add(seed)
	}
	pattern := regexp.MustCompile(`^[[:xdigit:]]{8}(-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}$`)
	f.Fuzz(func(t *testing.T, text string) {
		parsed, err := Parse(text)
		require.Equal(t, pattern.MatchString(text), err == nil)
		if err == nil {
			require.EqualValues(t, strings.ToLower(text), parsed)
		}
	})
}
