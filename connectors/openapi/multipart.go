package openapi

import (
	"bytes"
	"cmp"
	"encoding/json/jsontext"
	"mime/multipart"
	"net/http"
	"net/textproto"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"

	"toolgate/connectors/httpapi"
	"toolgate/internal/platform/jsonapi"
)

// fileSchema describes a file of a multipart body: its content in base64, or a fileArgument.
const fileSchema = `[{"type":"string"},{"type":"object","properties":{"content":{"type":"string"},"filename":{"type":"string"},` +
	`"contentType":{"type":"string"}},"required":["content"],"additionalProperties":false}]`

type fileArgument struct {
	Content     jsontext.Value `json:"content"`
	Filename    string         `json:"filename"`
	ContentType string         `json:"contentType"`
}

func encodeFileSchema(description string) jsontext.Value {
	return jsonapi.MustMarshal(struct {
		Description string         `json:"description,omitzero"`
		AnyOf       jsontext.Value `json:"anyOf"`
	}{description, jsontext.Value(fileSchema)})
}

func isFileSchema(s object) bool {
	return isLegacyFileSchema(s) || jsonapi.GetString(s["type"]) == "file"
}

func isLegacyFileSchema(s object) bool {
	return jsonapi.GetString(s["format"]) == "binary" || s["contentMediaType"] != nil && s["contentEncoding"] == nil
}

// describeMultipart sets the fields, files, styles and part types of b. It returns the description of the files for the model.
func (in *inputBuilder) describeMultipart(b *requestBody, media mediaSpec) (fileNote string, _ error) {
	fields, partTypes := in.collectProperties(media.Schema, 0), map[string]string{}
	b.Fields = fields.listNames()
	for _, name := range b.Fields {
		schema, declaredType := in.doc.resolveMembers(fields[name]), jsonapi.GetString(media.Encoding[name].ContentType)
		file := in.findFileSchema(schema)
		if file != nil || isUntypedBinary(schema, declaredType) {
			b.Files = append(b.Files, name)
		}
		if declaredType = cmp.Or(declaredType, jsonapi.GetString(file["contentMediaType"])); declaredType != "" {
			partTypes[name] = declaredType
		}
	}
	if len(partTypes) > 0 {
		in.route.mediaTypes.Parts = partTypes
	}
	hasStyles := slices.ContainsFunc(b.Fields, func(name string) bool { return media.Encoding[name].styleSpec != styleSpec{} })
	if hasStyles && !in.doc.hasVersion("3.0") && in.doc.allowNewFeature() { // OpenAPI 3.0 ignores styles in a multipart body
		if err := in.describeForm(b, media); err != nil {
			return "", err
		}
	}
	if b.Files != nil && in.doc.allowNewFeature() {
		in.schemaConverter = in.multipartConverter
		return " Give " + strings.Join(b.Files, ", ") + " as {content, filename, contentType}, with content in base64.", nil
	}
	if b.Files = in.listLegacyFileFields(media.Schema); b.Files != nil {
		return " Give the content of " + strings.Join(b.Files, ", ") + " in base64.", nil
	}
	return "", nil
}

// maxFileAlternatives bounds the subschemas of one keyword that findFileSchema inspects.
const maxFileAlternatives = 4

// findFileSchema returns the file's schema if field describes a file or an array of files, directly or in a subschema. Otherwise it returns nil.
func (in *inputBuilder) findFileSchema(field object) object {
	candidates := []object{field}
	for _, key := range []string{"allOf", "anyOf", "oneOf"} {
		alternatives := decodeItems(field[key])
		for _, raw := range alternatives[:min(len(alternatives), maxFileAlternatives)] {
			candidates = append(candidates, in.doc.resolveMembers(raw))
		}
	}
	for _, candidate := range candidates {
		if isFileSchema(candidate) {
			return candidate
		}
		if items := in.doc.resolveMembers(candidate["items"]); isFileSchema(items) {
			return items
		}
	}
	return nil
}

// isUntypedBinary reports whether a field is a file in the notation of OpenAPI 3.1: a binary encoding.contentType, and a schema without a type.
func isUntypedBinary(schema object, declaredType string) bool {
	isTyped := slices.ContainsFunc(strings.Fields("type properties enum allOf anyOf oneOf"), func(key string) bool { return schema[key] != nil })
	return !isTyped && declaredType != "" && !isJSON(declaredType) && !strings.HasPrefix(declaredType, "text/plain")
}

// listLegacyFileFields returns the schema's own properties that are files or arrays of files.
func (in *inputBuilder) listLegacyFileFields(schema jsontext.Value) (files []string) {
	properties := decodeMembers(in.doc.resolveMembers(schema)["properties"])
	for _, name := range listSortedKeys(properties) {
		if s := in.doc.resolveMembers(properties[name]); isLegacyFileSchema(s) || isLegacyFileSchema(in.doc.resolveMembers(s["items"])) {
			files = append(files, name)
		}
	}
	return files
}

// part is one part of a multipart body. filename is empty unless it is a file.
type part struct {
	name, filename, contentType string
	content                     []byte
}

var (
	// Parsers disagree on how to unescape these characters in Content-Disposition, so the API could read another name than policies did.
	unsafeFieldNamePattern = regexp.MustCompile(`["\\%\p{Cc}]|^$`)
	unsafeFilenamePattern  = regexp.MustCompile(`["\\/\p{Cc}]|%[[:xdigit:]]{2}|^\.+$`)
	// dispositionEscaper escapes a declared name as browsers do.
	dispositionEscaper = strings.NewReplacer(`"`, "%22", "\r", "%0D", "\n", "%0A")
)

// encodeMultipart ignores write errors, because writing to a bytes.Buffer cannot fail.
func (b *requestBody) encodeMultipart(fields object, partTypes map[string]string) ([]byte, string, error) {
	var out bytes.Buffer
	w := multipart.NewWriter(&out)
	for _, name := range listSortedKeys(fields) {
		parts, err := b.buildParts(name, fields[name], partTypes[name])
		if err != nil {
			return nil, "", err
		}
		for _, p := range parts {
			if !slices.Contains(b.Fields, p.name) && unsafeFieldNamePattern.MatchString(p.name) {
				return nil, "", newCollisionError(bodyArgument, p.name)
			}
			content, _ := w.CreatePart(p.buildHeader())
			_, _ = content.Write(p.content)
		}
	}
	_ = w.Close()
	return out.Bytes(), w.FormDataContentType(), nil
}

func (p part) buildHeader() textproto.MIMEHeader {
	disposition := `form-data; name="` + dispositionEscaper.Replace(p.name) + `"`
	if p.filename != "" {
		disposition += `; filename="` + dispositionEscaper.Replace(p.filename) + `"`
	}
	header := textproto.MIMEHeader{"Content-Disposition": {disposition}}
	if p.contentType != "" {
		header.Set("Content-Type", p.contentType)
	}
	return header
}

// buildParts returns the parts of one field: one for each item of an array, unless the field has a style.
func (b *requestBody) buildParts(name string, value jsontext.Value, declaredTypes string) (parts []part, _ error) {
	isFile, values := slices.Contains(b.Files, name), []jsontext.Value{value}
	switch s, hasStyle := b.Styles[name]; {
	case jsonapi.IsNull(value):
		return nil, nil
	case hasStyle && !isFile:
		return s.buildParts(name, value)
	case value.Kind() == '[':
		values = decodeItems(value)
	}
	for _, value := range values {
		if !isFile {
			parts = append(parts, newValuePart(name, value, declaredTypes))
			continue
		}
		p, err := newFilePart(name, value, declaredTypes)
		if err != nil {
			return nil, err
		}
		parts = append(parts, p)
	}
	return parts, nil
}

// buildParts returns a part for each pair that the style generates, without percent-encoding.
func (s style) buildParts(name string, value jsontext.Value) (parts []part, _ error) {
	if s.Style == "form" && !s.Explode {
		if err := checkItems(bodyArgument+"."+name, value, ","); err != nil {
			return nil, err
		}
	}
	for _, pair := range s.formatPairs(name, value) {
		escapedName, escapedContent, _ := strings.Cut(pair, "=")
		partName, _ := url.PathUnescape(escapedName) // formatPairs generates only valid escapes
		content, _ := url.PathUnescape(escapedContent)
		parts = append(parts, part{name: partName, content: []byte(content)})
	}
	return parts, nil
}

func newValuePart(name string, value jsontext.Value, declaredTypes string) part {
	p := part{name: name, content: []byte(formatValue(value)), contentType: selectPartType(declaredTypes, "application/json")}
	if isContainer := value.Kind() == '{' || value.Kind() == '['; isContainer && !isJSON(p.contentType) {
		p.contentType = "application/json"
	}
	return p
}

func newFilePart(name string, value jsontext.Value, declaredTypes string) (p part, err error) {
	argument, file := bodyArgument+"."+name, fileArgument{Content: value}
	if value.Kind() == '{' {
		if file.Content = nil; jsonapi.Unmarshal(value, &file) != nil {
			return p, httpapi.NewArgumentError("%s must be {content, filename, contentType}", argument)
		}
	}
	switch {
	case unsafeFilenamePattern.MatchString(file.Filename):
		return p, httpapi.NewArgumentError("%s.filename must not be only dots, or contain a quote, slash, backslash, percent-escape or control character", argument)
	case file.ContentType != "" && (!isValidMediaType(file.ContentType) || strings.HasPrefix(parseMediaType(file.ContentType), "multipart/")):
		return p, httpapi.NewArgumentError("%s.contentType must be the media type of a file, such as text/csv", argument)
	}
	p = part{name: name, filename: cmp.Or(file.Filename, name)}
	p.content, err = decodeBase64(argument, file.Content)
	p.contentType = cmp.Or(file.ContentType, selectPartType(declaredTypes, parseMediaType(http.DetectContentType(p.content))), octetStreamType)
	return p, err
}

// selectPartType selects from a comma-separated list of media types and ranges: the one that matches detectedType, or else the first type.
// It returns "" if the list has neither.
func selectPartType(declaredTypes, detectedType string) (selected string) {
	for contentType := range strings.SplitSeq(declaredTypes, ",") {
		contentType = strings.TrimSpace(contentType)
		isRange := strings.Contains(contentType, "*")
		switch matches, _ := path.Match(parseMediaType(contentType), detectedType); {
		case !isValidMediaType(contentType):
		case matches && isRange:
			return detectedType
		case matches:
			return contentType
		case !isRange:
			selected = cmp.Or(selected, contentType)
		}
	}
	return selected
}
