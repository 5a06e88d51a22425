package redact

import (
	"bytes"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"slices"
)

var (
	quotedMarker = []byte(`"` + redactionMarker + `"`)
	errScanLimit = errors.New("the scan exceeds MaxFilterMatches or maxTextDepth")
)

// valueState is what a value inherits from its location.
type valueState struct {
	layout     *Layout
	cursors    []pathCursor
	secretName []byte // set if the value belongs to a member that names a credential
	textDepth  int    // the number of enclosing strings
}

func (v valueState) isSchema() bool { return v.layout != nil && v.layout.IsSchema }

// documentScan collects the edits of the JSON value at the start of source.
type documentScan struct {
	*filterScan
	source []byte
	dec    *jsontext.Decoder

	edits []edit
	end   int   // the offset after the last byte that was scanned
	err   error // a syntax error; the edits before it are valid
}

func (s *filterScan) scanDocument(source []byte, state valueState) *documentScan {
	d := &documentScan{filterScan: s, source: source, dec: newDecoder(source)}
	state.cursors = appendCursors(state.cursors, s.anchoredCursors...)
	d.err = d.scanValue(state)
	d.end = max(d.end, d.getOffset())
	return d
}

func (d *documentScan) getOffset() int { return int(d.dec.InputOffset()) }

// getNextOffset returns the offset of the next token.
func (d *documentScan) getNextOffset() int {
	return skipWhile(d.source, d.getOffset(), func(c byte) bool { return isInSet(c, " \t\r\n:,") })
}

// scanValue masks the whole next value if a path selects it, or if its name denotes a credential. It scans that value all the same,
// because another filter may block on its content.
func (d *documentScan) scanValue(state valueState) error {
	kind, editCount := d.dec.PeekKind(), len(d.edits)
	isSelected := kind != 'n' && d.countPathMatches(state.cursors)
	if !isSelected && (state.secretName == nil || kind != '"' && kind != '0') {
		return d.scanContent(kind, state)
	}
	start := d.getNextOffset()
	state.cursors = slices.DeleteFunc(slices.Clone(state.cursors), pathCursor.isComplete)
	err := d.scanContent(kind, state)
	end := max(d.end, d.getOffset())
	if err != nil && end == d.getOffset() { // the value is malformed or truncated, so it is assumed to extend to the end of the line
		end = findNextByte(d.source, d.getNextOffset(), '\n')
	}
	if state.secretName != nil && (kind == '"' || kind == '0') && (err != nil || isCredentialMember(state.secretName, d.source[start:end])) {
		d.countSecretMatch()
		isSelected = true
	}
	if isSelected && start < end {
		d.edits, d.end = append(d.edits[:editCount], edit{span{start, end}, quotedMarker}), end
	}
	return err
}

func (d *documentScan) scanContent(kind jsontext.Kind, state valueState) error {
	switch {
	case d.isOverLimit():
		return errScanLimit
	case kind == '{':
		return d.scanObject(state)
	case kind == '[':
		return d.scanArray(state)
	}
	raw, err := d.dec.ReadValue()
	if err == nil && (kind == '"' || kind == '0') {
		d.edits = appendShifted(d.edits, d.scanScalar(raw, state), d.getOffset()-len(raw))
	}
	return err
}

func (d *documentScan) scanArray(state valueState) error {
	if _, err := d.dec.ReadToken(); err != nil {
		return err
	}
	for index := 0; d.dec.PeekKind() != ']'; index++ {
		item := state
		if d.hasPaths() && state.layout == nil {
			item.cursors = d.enterItem(state.cursors, index)
		}
		if err := d.scanValue(item); err != nil {
			return err
		}
	}
	_, err := d.dec.ReadToken()
	return err
}

func (d *documentScan) scanObject(state valueState) error {
	if _, err := d.dec.ReadToken(); err != nil {
		return err
	}
	var maskedNames map[string]int
	valueName := state.secretName // the name that a member called "value" belongs to, as in {"name": "API_KEY", "value": "…"}
	for d.dec.PeekKind() != '}' {
		raw, err := d.dec.ReadValue()
		if err != nil {
			return err
		}
		nameStart := d.getOffset() - len(raw)
		name := jsonEscaping.unescape(d.source[nameStart+1 : d.getOffset()-1])
		member, isProtocolMember := d.buildMemberState(state, name, valueName)
		if !isProtocolMember {
			if nameEdits := d.scanString(raw, valueState{textDepth: state.textDepth}); len(nameEdits) > 0 {
				if maskedNames == nil {
					maskedNames = map[string]int{}
				}
				d.edits = append(d.edits, edit{span{nameStart, d.getOffset()}, makeNameUnique(applyEdits(raw, nameEdits), maskedNames)})
			}
		}
		valueStart := d.getOffset()
		if err := d.scanValue(member); err != nil {
			return err
		}
		if d.hasSecretDetector() && (bytes.EqualFold(name, []byte("name")) || bytes.EqualFold(name, []byte("key"))) {
			if label := d.source[valueStart:d.getOffset()]; len(label) <= maxNameLength && isCredentialKey(label) {
				valueName = label
			}
		}
	}
	_, err := d.dec.ReadToken()
	return err
}

func (d *documentScan) buildMemberState(object valueState, name, valueName []byte) (member valueState, isProtocolMember bool) {
	member.textDepth = object.textDepth
	if object.isSchema() {
		member.layout = object.layout
		return member, false
	}
	if d.hasPaths() {
		member.cursors = d.enterMember(object.cursors, name)
	}
	if object.layout != nil {
		if member.layout, isProtocolMember = object.layout.Members[string(name)]; isProtocolMember {
			member.cursors = slices.DeleteFunc(member.cursors, pathCursor.isComplete)
			if member.layout == nil {
				member.cursors = appendCursors(member.cursors, d.anchoredCursors...)
			}
			return member, true
		}
	}
	switch {
	case !d.hasSecretDetector():
	case isCredentialKey(name):
		member.secretName = name
	case bytes.EqualFold(name, []byte("value")):
		member.secretName = valueName
	}
	return member, false
}

// makeNameUnique numbers each repetition of a masked name in one object, because JSON decoders reject duplicate names.
func makeNameUnique(quotedName []byte, maskedNames map[string]int) []byte {
	key := string(jsonEscaping.unescape(quotedName))
	if maskedNames[key]++; maskedNames[key] == 1 {
		return quotedName
	}
	return fmt.Appendf(nil, `%s#%d"`, quotedName[:len(quotedName)-1], maskedNames[key])
}

// scanScalar returns the edits of a string or number literal. A number that contains a match becomes a string.
func (s *filterScan) scanScalar(raw jsontext.Value, state valueState) []edit {
	switch layout := state.layout; {
	case raw.Kind() == '0':
		if (layout == nil || !layout.IsIdentifier) && len(s.matchText(nil, raw, true)) > 0 {
			return []edit{{span{0, len(raw)}, quotedMarker}}
		}
		return nil
	case layout != nil && layout.IsIdentifier:
		text := raw[1 : len(raw)-1]
		return appendShifted(nil, escapeEdits(text, mergeEdits(s.matchText(nil, jsonEscaping.unescape(text), false))), 1)
	case layout != nil && layout.IsBase64:
		if edits, isBase64 := s.scanBase64(raw, state); isBase64 {
			return edits
		}
	}
	return s.scanString(raw, state)
}

func (s *filterScan) scanString(raw jsontext.Value, state valueState) []edit {
	return appendShifted(nil, s.scanEscapedText(raw[1:len(raw)-1], state), 1)
}
