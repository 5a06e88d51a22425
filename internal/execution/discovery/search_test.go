package discovery

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestTokenize(t *testing.T) {
	for text, expected := range map[string]string{
		"forge.createIssues":     "forge create issue",
		"list_HTTPServers-v2":    "list http server v 2",
		"Repositories, address!": "repository address",
		"Größe 天气":               "größe 天 气",
		"(.*":                    "",
	} {
		assert.Equal(t, expected, strings.Join(tokenize(text), " "), text)
	}
}
