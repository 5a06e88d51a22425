package console

import (
	"html"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestRenderTextReplacesInvisibleCharactersWithCodePoints(t *testing.T) {
	for text, expected := range map[string]string{
		"a\u202eb\u2066":     `a[U+202E]b[U+2066]`,
		"\u200b\u200d\ufeff": `[U+200B U+200D U+FEFF]`,
		"tag\U000e0041":      `tag[U+E0041]`,
		"\u00a0\u3164\u2800": `[U+00A0 U+3164 U+2800]`,
		"x\ufe0f\r\x1b":      `x[U+FE0F U+000D U+001B]`,
		"é 漢 שלום\n\t<b>":    "é 漢 שלום\n\t&lt;b&gt;",
	} {
		actual := strings.NewReplacer("<bdi>", "", "</bdi>", "", `<mark class="invisible">`, "[", "</mark>", "]").Replace(string(renderText(text)))
		assert.Equal(t, expected, actual)
	}
}

func TestRenderJSONPreservesValuesAndTypes(t *testing.T) {
	tags := regexp.MustCompile(`(</?(div|dl|dt|dd|ul|li|span|bdi|code)>|<div class="data">)+`)
	for raw, expected := range map[string]string{
		`{"z": 9007199254740993, "a": "12", "e": ""}`: `z 9007199254740993 a <q> 12 </q> e <q> </q>`,
		`[{}, [], null, " x", "\u003cb>"]`:            `{} [] null <q>  x </q> &lt;b&gt;`,
		`[[[[[[[{"deep":"<i>"}]]]]]]]`:                html.EscapeString(`[{"deep":"<i>"}]`),
		`{"cut": "<i>...[truncated]`:                  html.EscapeString(`{"cut": "<i>...[truncated]`),
	} {
		assert.Equal(t, expected, strings.TrimSpace(tags.ReplaceAllString(string(renderJSON(raw)), " ")))
	}
}
