package expression_test

import (
	"encoding/json/jsontext"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/policy/expression"
)

func newInput(arguments string) *expression.Input {
	return &expression.Input{
		Arguments: jsontext.Value(arguments),
		Caller:    expression.Caller{ActorType: "agent", AgentID: "a1", Groups: []string{"finance"}},
		Context:   expression.Context{ProjectID: "p1"},
		Tool:      expression.Tool{Name: "write", IsWrite: true},
		Now:       time.Date(2030, 7, 3, 15, 30, 0, 0, time.UTC), // a Wednesday, 17:30 in Berlin
	}
}

// evaluateCondition returns "true", "false" or the evaluation error.
func evaluateCondition(t *testing.T, source string, input *expression.Input) string {
	t.Helper()
	program, err := expression.CompileCondition(source)
	if !assert.NoError(t, err, source) {
		return ""
	}
	holds, err := program.EvaluateCondition(input)
	if err != nil {
		return "error: " + err.Error()
	}
	return fmt.Sprint(holds)
}

func TestTrueExpressions(t *testing.T) {
	const arguments = `{"a":0.1,"b":0.2,"big":9007199254740993,"huge":123456789012345678901234567890,"cents":550,"five":5.0,"price":"12.50",
		"none":null,"list":[1,2.5],"user":{"id":"u"},"unread":1e999999999}`
	for source := range strings.Lines(`args.a + args.b == 0.3
		0.1 + 0.2 == 0.3 && -0.1 - .2 == -3e-1 && "é" != "" && 1.0 - -0.5 == 1.5
		args.big > 9007199254740992 && args.big != 9007199254740992.0 && args.big == 9007199254740993.0
		args.huge - 1 == 123456789012345678901234567889.0 && 9223372036854775807 + 1 > 9223372036854775807
		args.a < 1 && 1 > args.a && args.five == 5 && args.five in [4, 5] && 2.5 in args.list && 5u == args.five
		args.cents / 100 == 5.5 && 1 / 3 * 3 == 1 && args.cents % 100 == 50 && -7 % 2 == -1 && -args.a < 0
		size(args.list) * 1.5 == 3 && args.list[args.five - 4] == 2.5 && args.list == [1.0, 2.50]
		number(args.price) == 12.5 && double(args.price) * 2 == 25 && int(args.a * 25) == 2 && string(args.a * 3) == "0.3"
		args.none == null && args.a != null && has(args.none) && !has(args.other) && args.?user.?name.orValue("x") == "x"
		"user" in args && args.user == {"id": "u"} && args.map(key, key)[1] == "b"
		caller.agentId == "a1" && !has(caller.userId) && "finance" in caller.groups && context.projectId == "p1" && tool.isWrite
		now.getHours("Europe/Berlin") == 17 && now.getDayOfWeek("Europe/Berlin") == 3 && now.getHours() == 15 && now.getMinutes("+05:30") == 0
		timestamp("2030-08-03") > now + duration("720h") && timestamp("2030-08-02T17:30:00+02:00") - now == duration("720h")
		" A,b".trim().lowerAscii().split(",") == ["a", "b"] && args.price.matches("^[0-9.]+$") && cel.bind(x, args.five, x * x == 25)`) {
		assert.Equal(t, "true", evaluateCondition(t, source, newInput(arguments)), source)
	}
}

func TestEvaluationErrorsContainNoArgumentValue(t *testing.T) {
	arguments := `{"text":"secret","list":["secret"],"n":1e999999999,"CC":"secret","to":1,"To":2,"items":[` + strings.Repeat("1,", 2000) + `1],"long":"` + strings.Repeat("a", 1<<19) + `"}`
	for source, expected := range map[string]string{
		`args.amount > 5`:                               `line 1, column 5: the field "amount" is absent`,
		`args[args.text] > 5`:                           "a field is absent",
		`args.text > 5`:                                 "line 1, column 11: the operator does not apply to string and int",
		`args.text == true`:                             "does not apply to string and bool",
		`args.list in ["secret"]`:                       "does not apply to list and string",
		`args.text.all(x, x == "")`:                     "unexpected type",
		`args.text`:                                     "the result must be a bool, not string",
		`args.n > 5`:                                    "exponent",
		`has(args.cc)`:                                  "another letter case",
		`"cc" in args`:                                  "another letter case",
		`args.?cc.hasValue()`:                           "another letter case",
		`args.to == 1`:                                  "another letter case",
		`has(args.text.force)`:                          "absent",
		`timestamp(args.text) > now`:                    "a timestamp must have the form",
		`int(args.text) > 5`:                            "error: ",
		`1 / (size(args.list) - 1) > 0`:                 "division by zero",
		`args.long.matches("(a?){100}b")`:               "the cost exceeds",
		`args.items.all(x, args.long != "")`:            "the cost exceeds",
		`args.items.all(x, !(2 in args.items)) || true`: "the cost exceeds",
		`[[1]]` + strings.Repeat(`.map(a, [a, a, a, a])`, 20) + `.all(a, a == a)`: "the cost exceeds",
		`["a"]` + strings.Repeat(`.map(a, a + a + a + a)`, 20) + `.size() > 0`:    "the cost exceeds",
		`[1e300]` + strings.Repeat(`.map(a, a * a)`, 20) + `.size() > 0`:          "exceeds 4096 bits",
	} {
		actual := evaluateCondition(t, source, newInput(arguments))
		assert.Contains(t, actual, expected, source)
		assert.NotContains(t, actual, "secret", source)
	}
}

func TestCompileErrorsGiveThePosition(t *testing.T) {
	for source, expected := range map[string]string{
		"args.a >":                               "line 1, column 9: Syntax error",
		"true &&\n  caller.agent == 'x'":         "line 2, column 9: undefined field 'agent'",
		"arguments.a":                            "line 1, column 1: undeclared reference to 'arguments'",
		"tool.name > 5":                          "line 1, column 11: found no matching overload",
		"tool.name":                              "the result must be a bool, not string",
		`now.getHours("Europe/Berln") > 9`:       `line 1, column 13: "Europe/Berln" is not a time zone`,
		`now.getHours("Local") > 9`:              "is not a time zone",
		`now.getHours(args.zone) > 9`:            "must be a string literal",
		`args.a.matches(args.b)`:                 "must be a string literal",
		`args.a.matches("(")`:                    "missing closing )",
		`now > now + duration("30d")`:            "line 1, column 21",
		`path.within(args.a, ["/a", "b"])`:       `"b": a path must be absolute`,
		`email.allInDomain(args.a, "@a.com")`:    "a host must be",
		`shell.commands(args.a)[0].name == ""`:   "undefined field 'name'",
		strings.Repeat("true && ", 600) + "true": "exceeds 4096 characters",
	} {
		_, err := expression.CompileCondition(source)
		assert.ErrorContains(t, err, expected, source)
	}
}

func TestUnknownArguments(t *testing.T) {
	unknown := "error: " + expression.ErrArgumentsUnknown.Error()
	for source, expected := range map[string]string{
		`args.a > 1`:                         unknown,
		`has(args.a)`:                        unknown,
		`args.?a.orValue(0) == 0`:            unknown,
		`args.?a.?b.hasValue()`:              unknown,
		`"a" in args`:                        unknown,
		`args.a.exists(x, x == 1)`:           unknown,
		`[1].exists(x, x == args.a)`:         unknown,
		`!sql.isReadOnly(args.query)`:        unknown,
		`args.a.matches("a") ? true : false`: unknown,
		`!email.allInDomain([args.?to, args.?cc], "example.com")`: unknown,
		`args.a > 1 && tool.name == "read"`:                       "false",
		`args.a > 1 || tool.name == "write"`:                      "true",
	} {
		input := newInput("")
		input.ArgumentsUnknown = true
		assert.Equal(t, expected, evaluateCondition(t, source, input), source)
	}
}

func TestEvaluateAmount(t *testing.T) {
	program, err := expression.CompileAmount("args.price * args.count / 3")
	require.NoError(t, err)
	for arguments, expected := range map[string]string{
		`{"price":0.1,"count":9}`:              "0.3",
		`{"price":9007199254740993,"count":3}`: "9007199254740993",
		`{"price":1,"count":1}`:                "0." + strings.Repeat("3", 34),
		`{"price":1e100,"count":3}`:            "",
		`{"price":"1","count":3}`:              "",
	} {
		amount, err := program.EvaluateAmount(newInput(arguments))
		if assert.Equal(t, expected == "", err != nil, arguments) && err == nil {
			assert.Equal(t, expected, amount.String())
		}
	}
}

func TestListReferences(t *testing.T) {
	program, err := expression.CompileCondition(`args.user.id == args["x-y"] && args.?cc.hasValue() && args.to[0].name == args.m[args.key] && has(caller.userId)`)
	require.NoError(t, err)
	assert.Equal(t, []string{"cc", "key", "m", "to", "user.id", "x-y"}, program.ListArgumentPaths())
	assert.True(t, program.MayRead("caller", "userId"))
	assert.False(t, program.MayRead("caller", "tokenId"))
}

// FuzzExpression checks that no expression and arguments cause a panic or a nondeterministic result.
func FuzzExpression(f *testing.F) {
	f.Add(`args.a + 0.1 > 1 && args.b.all(x, x in [1, "a"])`, `{"a":1.5,"b":[1]}`)
	f.Add(`path.within(args.p, "/a") || timestamp(args.t) > now`, `{"p":"/b","t":"2030-01-01"}`)
	f.Fuzz(func(t *testing.T, source, arguments string) {
		if _, err := expression.CompileCondition(source); err == nil {
			assert.Equal(t, evaluateCondition(t, source, newInput(arguments)), evaluateCondition(t, source, newInput(arguments)))
		}
	})
}

func BenchmarkEvaluateCondition(b *testing.B) {
	const arguments = `{"path":"/srv/project/a.txt","query":"SELECT id, count(*) FROM orders WHERE total > 10 GROUP BY id","to":["a@example.com"]}`
	for name, source := range map[string]string{
		"path":  `!path.within(args.path, "/srv/project")`,
		"sql":   `!sql.isReadOnly(args.query)`,
		"email": `!email.allInDomain([args.?to, args.?cc, args.?bcc], "example.com")`,
		"time":  `now.getDayOfWeek("Europe/Berlin") in [1, 2, 3, 4, 5] && now.getHours("Europe/Berlin") >= 9`,
	} {
		program, err := expression.CompileCondition(source)
		require.NoError(b, err)
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if _, err := program.EvaluateCondition(newInput(arguments)); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
