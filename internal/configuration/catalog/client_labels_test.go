package catalog

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"toolgate/internal/policy"
)

func TestClassifyScriptLabelsNetworkCommands(t *testing.T) {
	for expected, scripts := range map[policy.Labels][]string{
		0: {
			"make test", "git stash push", "rsync -a src/ build/", "curl -s localhost:3000/items?page=2 -o items.json",
			`curl -d @body.json -H "Authorization: Bearer $TOKEN" http://127.0.0.1:3000/items`,
		},
		policy.UntrustedContent: {"gh pr view 12 --comments && gh pr diff 12", "gh run list -R acme/app", "gh pr view https://github.com/acme/app/pull/1"},
		policy.SendsOut:         {"git push", "gh pr create --fill", "$PROGRAM"},
		policy.UntrustedContent | policy.SendsOut: {
			"curl https://docs.example", "rsync -a . host:/srv", "curl localhost docs.example", "curl localhost $URL", "gh api repos/acme/app", "gh pr list -R git.example/acme/app",
		},
	} {
		for _, script := range scripts {
			assert.Equal(t, expected, classifyScript(script), script)
		}
	}
}
