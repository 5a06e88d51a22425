package redact

import (
	"bytes"
	"encoding/base64"
	"encoding/json/jsontext"
	"slices"
	"strings"
	"sync"
)

// minBase64Length prevents the fragments of a very short secret from matching unrelated base64.
const minBase64Length = 6

// Scrubber removes known secrets from text and JSON. It is safe for concurrent use. A nil Scrubber returns its input unchanged.
type Scrubber struct {
	mu             sync.RWMutex
	encodedSecrets [][]byte // append-only
}

// NewScrubber returns a Scrubber that matches secrets in their raw, base64, URL-encoded and JSON-escaped forms.
func NewScrubber(secrets []string) *Scrubber {
	s := &Scrubber{}
	s.AddSecrets(secrets)
	return s
}

// AddSecrets makes s match secrets too.
func (s *Scrubber) AddSecrets(secrets []string) {
	var variants []string
	for _, secret := range secrets {
		// HTTP trims the whitespace around a header value, such as the trailing newline of a pasted key.
		for _, value := range slices.Compact([]string{secret, strings.TrimSpace(secret)}) {
			if value != "" {
				variants = append(variants, value, strings.ReplaceAll(value, " ", "+"))
				variants = appendBase64Forms(variants, value)
			}
		}
	}
	slices.Sort(variants)
	s.mu.Lock()
	defer s.mu.Unlock()
	known := s.encodedSecrets
	for _, variant := range slices.Compact(variants) {
		if !slices.ContainsFunc(known, func(encoded []byte) bool { return string(encoded) == variant }) {
			s.encodedSecrets = append(s.encodedSecrets, []byte(variant))
		}
	}
}

func (s *Scrubber) listEncodedSecrets() [][]byte {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.encodedSecrets
}

// appendBase64Forms appends the base64 encoding of secret. For each of the three byte alignments inside longer data,
// it also appends the base64 characters that depend only on secret.
func appendBase64Forms(variants []string, secret string) []string {
	for _, encoding := range [...]*base64.Encoding{base64.StdEncoding, base64.URLEncoding} {
		variants = append(variants, encoding.EncodeToString([]byte(secret)))
		for offset := range 3 {
			encoded := encoding.EncodeToString(append(make([]byte, offset), secret...))
			if start, end := (offset*8+5)/6, (offset+len(secret))*8/6; end-start >= minBase64Length {
				variants = append(variants, encoded[start:end])
			}
		}
	}
	return variants
}

// ScrubText returns text with each secret replaced by the redaction marker.
func (s *Scrubber) ScrubText(text string) string {
	if s.isEmpty() {
		return text
	}
	raw := []byte(text)
	if spans := findInEncodedText(raw, maxEncodingDepth, s.findSpans); len(spans) > 0 {
		return string(appendMasked(nil, raw, spans))
	}
	return text
}

// ScrubJSON masks the secrets in v, and preserves all other bytes. A number that contains a secret becomes a string.
func (s *Scrubber) ScrubJSON(v jsontext.Value) jsontext.Value {
	if s.isEmpty() || len(s.findSpans(v)) == 0 && len(s.findDecodedSpans(v)) == 0 {
		return v
	}
	if !v.IsValid(jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)) {
		return appendQuoted(nil, s.ScrubText(string(v)))
	}
	renamed := false
	v = rewriteScalars(v, func(t scalar) []byte {
		raw := []byte(t.raw)
		if t.raw.Kind() == '"' {
			raw = raw[1 : len(raw)-1]
		}
		spans := mergeSpans(append(jsonEscaping.expandSpans(raw, mergeSpans(s.findSpans(raw))), s.findDecodedSpans(raw)...))
		if len(spans) == 0 {
			return nil
		}
		renamed = renamed || t.isName
		return append(bytes.ToValidUTF8(appendMasked([]byte{'"'}, raw, spans), []byte("\uFFFD")), '"')
	})
	if renamed {
		return deduplicateNames(v)
	}
	return v
}

func (s *Scrubber) isEmpty() bool { return s == nil || len(s.listEncodedSecrets()) == 0 }

// findDecodedSpans finds the secrets in raw JSON text after unescaping it. No returned span splits a JSON escape sequence.
func (s *Scrubber) findDecodedSpans(raw []byte) []span {
	unescaped := jsonEscaping.unescape(raw)
	if len(unescaped) == len(raw) && bytes.IndexByte(unescaped, '%') < 0 {
		return nil
	}
	return jsonEscaping.mapSpansToSource(raw, findInEncodedText(unescaped, maxEncodingDepth, s.findSpans))
}

func (s *Scrubber) findSpans(text []byte) []span {
	var spans []span
	for _, variant := range s.listEncodedSecrets() {
		for offset := 0; ; {
			i := bytes.Index(text[offset:], variant)
			if i < 0 {
				break
			}
			offset += i + len(variant)
			spans = append(spans, span{offset - len(variant), offset})
		}
	}
	return spans
}
