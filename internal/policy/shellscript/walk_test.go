package shellscript_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/policy/shellscript"
)

var programsByScript = map[string]string{
	"a | b && c; d & e || (f; { g; })":                 "a b c d e f g",
	"a \"$(b)\" `c` <(d) ${x:-$(e)} > $(f)":            "f b c d e a",
	"if a; then b; fi; for x in $(c); do d; done":      "a b c d",
	"export X=$(a); f() { b; }; [ -f x ]; time c":      "a export b [ c",
	"cat <<EOF\n$(a)\nEOF\ncat <<'EOF'\n$(b)\nEOF":     "a cat cat",
	"sudo -u root X=1 env -i timeout -s9 5 /bin/RM x":  "sudo env timeout rm",
	`bash -euo pipefail -c 'a; eval "b x"'; trap c 0`:  "bash a eval b trap c",
	"sh <<'EOF'\na $X\nEOF":                            "sh a",
	`find . -exec a {} + -exec b + \; | xargs -n 1 c`:  "find a b xargs c",
	`"$HOME/bin/a"; env X="$Y" timeout --signal=9 5 b`: "a env timeout b",
	"command -v a # b":                                 "command",
}

func listPrograms(commands []shellscript.Command) (programs []string) {
	for _, command := range commands {
		programs = append(programs, command.Program)
	}
	return programs
}

func TestListCommandsFindsEveryProgram(t *testing.T) {
	for script, expected := range programsByScript {
		commands, err := shellscript.ListCommands(script)
		assert.NoError(t, err, script)
		assert.Equal(t, strings.Fields(expected), listPrograms(commands), script)
	}
}

func TestListCommandsRejectsUnknownPrograms(t *testing.T) {
	for _, script := range []string{
		"a '", "$X", "$(a) b", "/bin/r? x", "{rm,x}", `$'\x72m' x`, `eval "$X"`, `sh -c "a $X"`, "env -S 'a b'", "sudo -D / a", "timeout $X a", "env X=$Y a", "$X/a", `"$@/a"`,
		"xargs -I% sh -c 'a %'", "xargs sudo", "alias a=b", "a ${X@P}", "a @($(b))", "a\r# ; b", strings.Repeat("a;", 300), strings.Repeat("eval ", 10) + "a",
		strings.Repeat("nohup ", 200) + strings.Repeat("a ", 1000),
	} {
		_, err := shellscript.ListCommands(script)
		assert.Error(t, err, script)
	}
}

func TestCommandFields(t *testing.T) {
	commands, err := shellscript.ListCommands(`cd sub; { a | X=1 b -rf --mode=x "c d" -- -e 2>&1 >/dev/null; } >>../log; >"$F"`)
	require.NoError(t, err)
	require.Equal(t, []string{"cd", "a", "b", ""}, listPrograms(commands))
	b := commands[2]
	assert.Equal(t, []string{"-rf", "--mode=x", "c d", "--", "-e"}, b.Args)
	assert.Equal(t, []string{"-r", "-f", "--mode"}, b.Flags)
	assert.Equal(t, []string{"c d", "-e"}, b.Operands)
	assert.Equal(t, []string{"c d", "sub/c d", "-e", "sub/-e"}, b.Paths)
	assert.Equal(t, []string{"../log", "log"}, b.Writes)
	assert.Equal(t, []string{"X"}, b.Env)
	assert.Equal(t, []string{"a"}, b.Inputs)
	assert.Len(t, b.Redirects, 3)
	assert.False(t, b.Dynamic)
	assert.Equal(t, []string{shellscript.UnknownPath}, commands[3].Writes)
}

func TestPathsOfLastCommand(t *testing.T) {
	for script, expected := range map[string]string{
		"cd a && b && rm ../x":              "x",
		"cd a && b; rm ../x":                "../x x",
		"cd a && b || rm ../x":              "../x x",
		"! cd a && rm ../x":                 "../x x",
		"(cd a) && rm ../x":                 "../x x",
		"cd a | b && rm ../x":               "../x x",
		"a || cd b && rm ../x":              "../x x",
		"f() { cd; }; cd /a && f && rm x":   "/",
		"rm a/{b,c{,.d}} .{.,e}/f":          "a/b a/c a/c.d ../f .e/f",
		"rm .coverage* .* a{1..3}":          ".coverage* / /",
		"find a ../b -name x -exec rm {} +": "a/{} ../b/{}",
		"find -L a -exec rm {} +":           "/",
		`find a -exec rm {}/../.. \;`:       "/",
	} {
		commands, err := shellscript.ListCommands(script)
		require.NoError(t, err, script)
		assert.Equal(t, strings.Fields(expected), commands[len(commands)-1].Paths, script)
	}
}

// FuzzListCommands checks that a script has the same programs when a shell runs it.
func FuzzListCommands(f *testing.F) {
	for script := range programsByScript {
		f.Add(script)
	}
	f.Fuzz(func(t *testing.T, script string) {
		commands, err := shellscript.ListCommands(script)
		wrapped, wrappedErr := shellscript.ListCommands("sh -c ' " + strings.ReplaceAll(script, "'", `'\''`) + "'")
		if err == nil && wrappedErr == nil {
			assert.Equal(t, slices.Insert(listPrograms(commands), 0, "sh"), listPrograms(wrapped))
		}
	})
}
