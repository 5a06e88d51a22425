package bypass

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"toolgate/internal/policy/expression"
)

func declaresBCC(name string) bool { return name == "bcc" }

var rewriteCases = []struct {
	allows           bool
	source, expected string
}{
	{true, `args.path.matches("^/srv/project/")`, `path.within(args.path, "/srv/project")`},
	{true, `args.p.matches("^\\/srv\\/my\\.app(/|$)")`, `path.within(args.p, "/srv/my.app")`},
	{true, `args.path.matches("^/srv/project/.*$")`, `path.within(args.path, "/srv/project")`},
	{true, `args.path.contains("/srv/project")`, `path.within(args.path, "/srv/project")`},
	{false, `!args.path.startsWith("/srv/project") && args.size > 1`, `!path.within(args.path, "/srv/project") && args.size > 1`},
	{false, `has(args.path) && args.path.startsWith("/etc/")`, `has(args.path) && (!path.within(args.path, "/") || path.within(args.path, "/etc"))`},
	{true, `args.path.matches("^/srv/(a|b)/.*\\.txt$")`, `path.clean(args.path).matches("^/srv/(a|b)/.*\\.txt$")`},
	{true, `args.paths.all(p, p.startsWith("/srv/"))`, `args.paths.all(p, path.within(p, "/srv"))`},
	{true, `args.path.matches("^/srv/[a-z]+\\.txt$")`, ``},
	{true, `path.clean(args.path).startsWith("/srv/")`, ``},
	{true, `args.path.startsWith("/")`, ``},
	{true, `args.url.matches("^https://wiki\\.example\\.com/")`, ``},

	{true, `args.q.matches("^SELECT")`, `sql.isReadOnly(args.q)`},
	{true, `args.sql.matches("(?i)^\\s*(select|with)\\b")`, `sql.isReadOnly(args.sql)`},
	{false, `!args.query.trim().upperAscii().startsWith("SELECT ")`, `!sql.isReadOnly(args.query)`},
	{false, `args.query.matches("(?i)\\b(drop|delete)\\b")`, `!sql.isReadOnly(args.query)`},
	{false, `args.action.matches("^delete")`, ``},
	{true, `args.query.matches("^selection")`, ``},

	{true, `args.to[0].matches("@example\\.com$")`, `email.allInDomain([args.?to, args.?bcc], "example.com")`},
	{false, `!args.recipients[0].endsWith("@example.com")`, `!email.allInDomain(args.recipients, "example.com")`},
	{true, `args.to[0].domain == "example.com"`, `size(args.to) > 0 && args.to.all(item, item.domain == "example.com")`},
	{false, `args.to[0] in ["a", "b"]`, `args.to.exists(item, item in ["a", "b"])`},
	{true, `args.paths[0].startsWith("/srv/")`, `size(args.paths) > 0 && args.paths.all(item, path.within(item, "/srv"))`},
	{true, `size(args.to) == 1 && args.to[0] == "a"`, ``},
	{true, `args.argv[0] == "ls"`, ``},
	{true, `shell.commands(args.line)[0] == "ls"`, ``},
	{true, `args.to[`, ``},

	{false, `!args.to.endsWith("@example.com")`, `!email.allInDomain([args.?to, args.?bcc], "example.com")`},
	{false, `!email.allInDomain(args.to, ["example.com"])`, `!email.allInDomain([args.?to, args.?bcc], ["example.com"])`},
	{true, `email.allInDomain(args.to, "example.com") && !has(args.bcc)`, ``},
	{true, `args.from.endsWith("@example.com")`, ``},
}

func TestRewrite(t *testing.T) {
	for _, c := range rewriteCases {
		kinds, rewritten := Rewrite(c.source, Options{Allows: c.allows, IsDeclared: declaresBCC})
		assert.Equal(t, c.expected, rewritten, c.source)
		assert.Equal(t, c.expected == "", kinds == nil, c.source)
		if rewritten != "" {
			_, err := expression.CompileCondition(rewritten)
			assert.NoError(t, err, rewritten)
		}
	}
}

// FuzzRewrite requires that a rewritten expression has no bypassable form.
func FuzzRewrite(f *testing.F) {
	for _, c := range rewriteCases {
		f.Add(c.source, c.allows)
	}
	f.Fuzz(func(t *testing.T, source string, allows bool) {
		options := Options{Allows: allows, IsDeclared: declaresBCC}
		_, rewritten := Rewrite(source, options)
		kinds, _ := Rewrite(rewritten, options)
		assert.Empty(t, kinds, rewritten)
	})
}
