package console

import (
	"bytes"
	"encoding/json/jsontext"
	"fmt"
	"html"
	"html/template"
	"reflect"
	"strings"

	"toolgate/internal/platform/redact"
)

// This is the only file that generates HTML outside templates. All untrusted text is escaped by writeText.

// maxRenderDepth is the nesting depth from which renderJSON shows values as raw JSON.
const maxRenderDepth = 6

// toText formats value, dereferencing a pointer. It returns "" for nil.
func toText(value any) string {
	if target := reflect.Indirect(reflect.ValueOf(value)); target.IsValid() {
		return fmt.Sprint(target.Interface())
	}
	return ""
}

// needsBadge reports whether r is an invisible character other than a line feed or tab.
func needsBadge(r rune) bool { return r != '\n' && r != '\t' && redact.IsInvisible(r) }

// renderText returns value as escaped HTML, with each invisible character replaced by a badge that shows its code point.
func renderText(value any) template.HTML {
	var out strings.Builder
	writeText(&out, toText(value))
	return template.HTML(out.String())
}

func writeText(out *strings.Builder, text string) {
	out.WriteString("<bdi>")
	for text != "" {
		start := strings.IndexFunc(text, needsBadge)
		if start < 0 {
			start = len(text)
		}
		out.WriteString(html.EscapeString(text[:start]))
		rest := strings.TrimLeftFunc(text[start:], needsBadge)
		if invisibleRun := text[start : len(text)-len(rest)]; invisibleRun != "" {
			fmt.Fprintf(out, `<mark class="invisible">%s</mark>`, strings.Trim(fmt.Sprintf("%U", []rune(invisibleRun)), "[]"))
		}
		text = rest
	}
	out.WriteString("</bdi>")
}

// renderJSON returns JSON as nested HTML lists, untruncated and in document order. Invalid JSON is rendered as text.
func renderJSON(value any) template.HTML {
	raw := jsontext.Value(toText(value))
	if !raw.IsValid() {
		return `<div class="data"><code>` + renderText(string(raw)) + `</code></div>`
	}
	var out strings.Builder
	out.WriteString(`<div class="data">`)
	writeValue(&out, jsontext.NewDecoder(bytes.NewBuffer(raw)))
	return template.HTML(out.String() + "</div>")
}

// writeValue ignores the decoder's errors, since the JSON is valid.
func writeValue(out *strings.Builder, dec *jsontext.Decoder) {
	kind := dec.PeekKind()
	if kind == '"' {
		token, _ := dec.ReadToken()
		writeString(out, token.String())
		return
	}
	if kind != '{' && kind != '[' || dec.StackDepth() >= maxRenderDepth {
		raw, _ := dec.ReadValue()
		writeLiteral(out, string(raw))
		return
	}
	_, _ = dec.ReadToken()
	switch next := dec.PeekKind(); {
	case next == '}' || next == ']':
		writeLiteral(out, string([]byte{byte(kind), byte(next)}))
	case kind == '{':
		out.WriteString("<dl>")
		for dec.PeekKind() != '}' {
			name, _ := dec.ReadToken()
			out.WriteString("<dt>")
			writeText(out, name.String())
			out.WriteString("</dt><dd>")
			writeValue(out, dec)
			out.WriteString("</dd>")
		}
		out.WriteString("</dl>")
	default:
		out.WriteString("<ul>")
		for dec.PeekKind() != ']' {
			out.WriteString("<li>")
			writeValue(out, dec)
			out.WriteString("</li>")
		}
		out.WriteString("</ul>")
	}
	_, _ = dec.ReadToken()
}

// writeString quotes s if it is empty, has leading or trailing whitespace, or would parse as JSON.
func writeString(out *strings.Builder, s string) {
	tag := "span"
	if s == "" || s != strings.TrimSpace(s) || jsontext.Value(s).IsValid() {
		tag = "q"
	}
	out.WriteString("<" + tag + ">")
	writeText(out, s)
	out.WriteString("</" + tag + ">")
}

func writeLiteral(out *strings.Builder, raw string) {
	out.WriteString("<code>")
	writeText(out, raw)
	out.WriteString("</code>")
}
