package redact

import (
	"encoding/json/jsontext"
	"errors"
	"strconv"
)

// walker copies a JSON value in one pass, and masks probable secrets.
type walker struct {
	truncate       bool                // truncate long strings and arrays
	maxOutputBytes int                 // if positive, stop when len(out) exceeds it
	onSecret       func(secret []byte) // if set, it receives each secret, and no output is written

	dec     *jsontext.Decoder
	path    []byte
	out     []byte
	fields  []string
	renamed bool // a member name was changed, and may now duplicate another
}

var errOutputLimit = errors.New("output size limit reached")

func (w *walker) walk(v jsontext.Value) {
	w.fields = []string{}
	if len(v) == 0 {
		w.write("null")
		return
	}
	w.dec = newDecoder(v)
	if err := w.walkValue(); err != nil && !errors.Is(err, errOutputLimit) {
		w.out, w.path = nil, nil
		w.writeMarker()
	}
}

func (w *walker) getJSON() jsontext.Value {
	if w.renamed {
		return deduplicateNames(w.out)
	}
	return w.out
}

func (w *walker) walkValue() error {
	switch w.dec.PeekKind() {
	case '{':
		return w.walkContainer("{", "}", w.walkMember)
	case '[':
		return w.walkContainer("[", "]", w.walkItem)
	}
	raw, err := w.dec.ReadValue()
	switch {
	case err != nil:
		return err
	case raw.Kind() == '"':
		if w.writeString(w.unquote(raw)) {
			w.recordPath()
		}
	case w.onSecret == nil:
		w.out = append(w.out, raw...)
	}
	return nil
}

func (w *walker) walkContainer(opening, closing string, element func(index int) error) error {
	if _, err := w.dec.ReadToken(); err != nil {
		return err
	}
	w.write(opening)
	parent := len(w.path)
	for i := 0; w.dec.PeekKind() != jsontext.Kind(closing[0]); i++ {
		if w.maxOutputBytes > 0 && len(w.out) > w.maxOutputBytes {
			return errOutputLimit
		}
		if err := element(i); err != nil {
			return err
		}
		w.path = w.path[:parent]
	}
	w.write(closing)
	_, err := w.dec.ReadToken()
	return err
}

func (w *walker) walkItem(index int) error {
	if w.truncate && index >= maxArrayItems {
		if index == maxArrayItems {
			w.write(`,"` + truncationMarker + `"`)
		}
		_, err := w.dec.ReadValue() // faster than SkipValue
		return err
	}
	if index > 0 {
		w.write(",")
	}
	w.path = append(strconv.AppendInt(append(w.path, '['), int64(index), 10), ']')
	return w.walkValue()
}

func (w *walker) walkMember(index int) error {
	raw, err := w.dec.ReadValue()
	if err != nil {
		return err
	}
	if index > 0 {
		w.write(",")
	}
	if len(w.path) > 0 {
		w.path = append(w.path, '.')
	}
	name := w.unquote(raw)
	if w.writeString(name) {
		w.path = append(w.path, redactionMarker...)
		w.recordPath()
		w.renamed = true
	} else {
		w.path = append(w.path, sliceFirstChars(name, maxNameLength)...)
		w.renamed = w.renamed || len(raw) > min(maxStringChars, len(name)+len(`""`)) // truncated, or a NUL was replaced
	}
	w.write(":")
	if kind := w.dec.PeekKind(); kind == 'n' || kind == 't' || kind == 'f' || !isSecretName(name) {
		return w.walkValue()
	}
	secret, err := w.dec.ReadValue()
	if w.onSecret != nil {
		w.reportLeaves(secret)
	}
	w.writeMarker()
	return err
}

// writeString writes text as a JSON string, and reports whether it contained a secret.
func (w *walker) writeString(text []byte) bool {
	spans := findInEncodedText(text, maxEncodingDepth, findSecrets)
	switch {
	case w.onSecret != nil:
		w.reportSpans(text, spans)
	case !w.truncate && len(spans) == 0:
		w.out = appendQuoted(w.out, text)
	case !w.truncate:
		w.out = appendQuoted(w.out, appendMasked(nil, text, spans))
	case len(spans) > 0 && len(findKnownTokens(text)) > 0:
		w.write(`"` + redactionMarker + `"`)
	default:
		w.out = appendQuoted(w.out, maskAndTruncate(text, spans, maxStringChars))
	}
	return len(spans) > 0
}

// unquote decodes a JSON string. If w.truncate is set, it decodes only the prefix that can affect the output.
func (w *walker) unquote(raw []byte) []byte {
	raw = raw[1 : len(raw)-1]
	if w.truncate {
		raw = raw[:min(len(raw), maxStringChars*len(`\ud83d\ude00`)+lookaheadBytes)]
	}
	return jsonEscaping.unescape(raw)
}

func (w *walker) reportSpans(text []byte, spans []span) {
	for _, s := range spans {
		w.onSecret(text[s.start:s.end])
	}
}

// reportLeaves passes each string and number in v, the value of a secret field, to w.onSecret.
func (w *walker) reportLeaves(v jsontext.Value) {
	for t := range iterateScalars(v) {
		switch {
		case t.isName:
		case t.raw.Kind() == '"':
			text := w.unquote(t.raw)
			w.onSecret(text)
			w.reportSpans(text, findSecrets(text))
		default:
			w.onSecret(t.raw)
		}
	}
}

func (w *walker) writeMarker() {
	w.write(`"` + redactionMarker + `"`)
	w.recordPath()
}

func (w *walker) recordPath() {
	switch {
	case len(w.fields) == maxFields:
	case len(w.path) == 0:
		w.fields = append(w.fields, "$")
	default:
		w.fields = append(w.fields, truncateText(w.path, maxStringChars))
	}
}

func (w *walker) write(s string) {
	if w.onSecret == nil {
		w.out = append(w.out, s...)
	}
}
