package redact

import (
	"bytes"
	"encoding/base64"
	"encoding/json/jsontext"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const testCardNumber = "4111111111111111"

var allDetectors = FilterConfig{Detectors: []string{KindSecret, KindCardNumber, KindEmail}}

func compileFilters(t testing.TB, configs ...FilterConfig) (filters []*Filter) {
	for _, config := range configs {
		filter, err := CompileFilter(config)
		require.NoError(t, err)
		filters = append(filters, filter)
	}
	return filters
}

// expandTemplate returns the input and the expected output of a template, in which «…» encloses each value that must be masked.
// ‹…› encloses a JSON value that must become a quoted marker.
func expandTemplate(template string) (input, expected string) {
	input = strings.NewReplacer("«", "", "»", "", "‹", "", "›", "").Replace(template)
	expected = regexp.MustCompile(`(?s)«.*?»`).ReplaceAllString(template, Marker)
	return input, regexp.MustCompile(`(?s)‹.*?›`).ReplaceAllString(expected, `"`+Marker+`"`)
}

func assertTextsFiltered(t *testing.T, config FilterConfig, templates ...string) {
	t.Helper()
	filters := compileFilters(t, config)
	for _, template := range templates {
		input, expected := expandTemplate(template)
		assert.Equal(t, expected, string(FilterText(filters, []byte(input)).Output))
		for range 3 { // the same text in 1 to 3 levels of JSON strings
			input, expected = string(appendQuoted(nil, input)), string(appendQuoted(nil, expected))
			assert.Equal(t, expected, string(FilterJSON(filters, jsontext.Value(input), nil).Output))
		}
	}
}

func TestFilterMasksPaths(t *testing.T) {
	assertTextsFiltered(t, FilterConfig{Paths: []string{"customer.ssn", "items[*].price", "rows.1", "$.id", "structuredContent.salary"}},
		`{"customer": {"ssn": ‹"078"›, "name": "A"}, "ssn": 1, "big": 12345678901234567890123, "x": 1.50}`,
		`{"data": [{"Customer": {"SSN": ‹{"a": [1]}›}}, {"customer": [{"ssn": ‹7›}, {"ssn": null}]}]}`,
		`{"cust\u006fmer": {"ssn": ‹true›}, "customer.ssn": ‹"078"›, "salary": ‹9›}`,
		`{"items": [{"price": ‹1›}], "rows": [0, ‹1›, 2], "id": ‹1›, "owner": {"id": 2}}`,
		`[{"id": ‹1›}, {"id": ‹2›}]`,
		"Found:\n```json\n{\"salary\": ‹1›}\n```\n{\"salary\": ‹2›}\n{\"salary\":‹3›} done",
		"{\"a\": 1, \"salary\": ‹\"trunca›\nnext line",
		`{"a": undefined, "b": {"salary": ‹2›}}`,
		`{"a": NaN, "ssn": "«078»", "salary": «2»}`,
		`{'customer': {'ssn': '«078»', 'name': 'A'}, 'price': «[1, 2]»}`,
		`salary: 5 {not JSON}`,
	)
}

func TestFilterMasksPatterns(t *testing.T) {
	assertTextsFiltered(t, FilterConfig{Patterns: []string{`\bEMP-\d+`, `(?m)^\d{9}$`, `(?s)BEGIN.*?END`}},
		`«EMP-1»,«EMP-22» TEMP-3 é«EMP-4»`,
		"«123456789»\n1234567890\n«987654321»",
		`{"«EMP-1»": ‹123456789›, "note": "«\u0045MP-2»"}`,
		`a «BEGIN {"k": "EMP-1"} END» b «BEGIN END»`,
		`https://example.com/?q=«%45MP-1»&r=2`,
	)
}

func TestFilterPatternIsLinear(t *testing.T) {
	pattern, err := compileFilterPattern(`a(.*z)?`)
	require.NoError(t, err)
	text := bytes.Repeat([]byte("a "), 2000)
	spans := pattern.findMatches(text)
	assert.Less(t, len(spans), 2*maxPatternPasses, "each search reads the rest of the text")
	assert.Equal(t, len(text), spans[len(spans)-1].end, "the unsearched text is masked")
}

func TestFilterKeepsMaskedNamesUnique(t *testing.T) {
	result := FilterJSON(compileFilters(t, allDetectors), jsontext.Value(`{"a@example.com":1,"b@example.com":2,"[REDACTED]":3}`), nil)
	assert.True(t, jsontext.Value(result.Output).IsValid(), "%s", result.Output)
	assert.Equal(t, []map[string]int{{KindEmail: 2}}, result.Counts)
}

func TestFilterCountsMatchesInsideMaskedValue(t *testing.T) {
	filters := compileFilters(t, FilterConfig{Paths: []string{"payment"}}, FilterConfig{Action: ActionBlock, Detectors: []string{KindCardNumber}})
	result := FilterJSON(filters, jsontext.Value(`{"payment":{"number":`+testCardNumber+`}}`), nil)
	assert.Equal(t, `{"payment":"[REDACTED]"}`, string(result.Output))
	assert.Equal(t, []map[string]int{{KindPath: 1}, {KindCardNumber: 1}}, result.Counts)
}

func TestFilterPreservesLayout(t *testing.T) {
	layout := &Layout{Members: map[string]*Layout{"type": {IsIdentifier: true}, "text": nil, "blob": {IsBase64: true}, "schema": {IsSchema: true}}}
	filters := compileFilters(t, FilterConfig{Paths: []string{"text", "type"}, Patterns: []string{`^text$`}, Detectors: []string{KindCardNumber}})
	formatBlob := func(data string) string { return `{"blob":"` + base64.StdEncoding.EncodeToString([]byte(data)) + `"}` }
	encodeUTF16 := func(text string) string { return "\xff\xfe" + strings.Join(strings.Split(text, ""), "\x00") + "\x00" }
	for input, expected := range map[string]string{
		`{"type":"text","text":"a","schema":{"type":"object"},"other":{"type":1}}`: `{"type":"text","text":"a","schema":{"type":"object"},"other":{"type":"[REDACTED]"}}`,
		formatBlob("caf\xe9," + testCardNumber):                                    formatBlob("caf\xe9," + Marker),
		formatBlob(`{"type":1}`):                                                   formatBlob(`{"type":"[REDACTED]"}`),
		formatBlob(encodeUTF16("n " + testCardNumber)):                             formatBlob(encodeUTF16("n " + Marker)),
		formatBlob("\x89\x00 " + testCardNumber):                                   formatBlob("\x89\x00 " + testCardNumber),
		`{"blob":"4111 1111 1111 1111"}`:                                           `{"blob":"[REDACTED]"}`,
	} {
		assert.Equal(t, expected, string(FilterJSON(filters, jsontext.Value(input), layout).Output))
	}
}

func TestFilterReportsIncompleteScan(t *testing.T) {
	filters := compileFilters(t, FilterConfig{Paths: []string{"a.*"}})
	nested := `{"b":1}`
	for range maxTextDepth + 1 {
		nested = `{"b":` + string(appendQuoted(nil, nested)) + `}`
	}
	for _, input := range []string{`{"a":`, nested, `{"a":[` + strings.Repeat("1,", MaxFilterMatches) + `1]}`} {
		assert.Equal(t, FilterResult{IsIncomplete: true}, FilterJSON(filters, jsontext.Value(input), nil))
	}
}

func TestCompileFilterRejectsInvalidConfig(t *testing.T) {
	for _, config := range []FilterConfig{
		{}, {Action: "drop", Paths: []string{"a"}}, {Detectors: []string{"phone"}},
		{Paths: []string{""}}, {Paths: []string{"a..b"}}, {Paths: []string{"/a/b"}}, {Paths: []string{"card*"}}, {Paths: []string{"a[?(@.b)]"}},
		{Patterns: []string{"("}}, {Patterns: []string{"a*"}}, {Patterns: []string{"a{1000}b{1000}c{1000}"}},
	} {
		_, err := CompileFilter(config)
		assert.Error(t, err, "%+v", config)
	}
}

func FuzzFilterJSON(f *testing.F) {
	f.Add(`{"a":{"ssn":[1]},"x@example.com":4111111111111111,"password":"hunter22"}`)
	f.Add(`text {"ssn": "a\"b", "n": "EMP-1 {\"ssn\": 1"} [{"token":"abcd`)
	filters := compileFilters(f, allDetectors, FilterConfig{Paths: []string{"ssn", "$.a.*.b"}, Patterns: []string{`EMP-\d+`, `"n":.`}})
	f.Fuzz(func(t *testing.T, text string) {
		for _, input := range []jsontext.Value{jsontext.Value(text), appendQuoted(nil, text)} {
			result := FilterJSON(filters, input, nil)
			if !input.IsValid() || result.IsIncomplete {
				continue
			}
			require.True(t, jsontext.Value(result.Output).IsValid(), "%s", result.Output)
			if result.Counts == nil {
				require.Equal(t, []byte(input), result.Output)
			}
		}
	})
}

func FuzzFilterPattern(f *testing.F) {
	f.Add(`\bé?a+|^b`, "aa éab\nba")
	f.Fuzz(func(t *testing.T, source, text string) {
		pattern, err := compileFilterPattern(source)
		if err != nil {
			return
		}
		spans := mergeSpans(pattern.findMatches([]byte(text)))
		for _, match := range pattern.first.FindAllStringIndex(text, -1) {
			isCovered := slices.ContainsFunc(spans, func(s span) bool { return s.start <= match[0] && match[1] <= s.end })
			require.True(t, isCovered || match[0] == match[1], "%v is not in %v", match, spans)
		}
	})
}

func BenchmarkFilterJSON(b *testing.B) {
	var records []string
	for i := range 3000 {
		records = append(records, fmt.Sprintf(`{"id":%d,"created":"2027-01-07T03:52:13Z","url":"https://example.com/orders/%[1]d?view=full","total":129.95,`+
			`"note":"The parcel left the warehouse on Monday, and the carrier expects to deliver it within three working days."}`, 1_700_000_000_000+i))
	}
	structured := `{"orders":[` + strings.Join(records, ",") + `]}`
	input := jsontext.Value(`{"text":` + string(appendQuoted(nil, structured)) + `,"structuredContent":` + structured + `}`)
	for name, config := range map[string]FilterConfig{
		"secret": {Detectors: []string{KindSecret}}, "card_number": {Detectors: []string{KindCardNumber}}, "email": {Detectors: []string{KindEmail}}, "all_detectors": allDetectors,
		"path": {Paths: []string{"orders.*.total"}}, "literal_pattern": {Patterns: []string{`EMP-\d+`}}, "class_pattern": {Patterns: []string{`\b\d{3}-\d{2}-\d{4}\b`}},
	} {
		b.Run(name, func(b *testing.B) {
			filters := compileFilters(b, config)
			b.SetBytes(int64(len(input)))
			for b.Loop() {
				FilterJSON(filters, input, nil)
			}
		})
	}
}
