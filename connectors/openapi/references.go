package openapi

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"net/url"
	"strings"

	"toolgate/internal/platform/egress"
)

// maxRefDepth bounds a chain of references.
const maxRefDepth = 100

var errNoTarget = errors.New("has no target")

type reference struct {
	Ref string `json:"$ref"`
}

// getRef returns the $ref of raw, or "" if raw is not a reference.
func getRef(raw jsontext.Value) string {
	var decoded reference
	if json.Unmarshal(raw, &decoded, allowDuplicateNames) != nil {
		return ""
	}
	return decoded.Ref
}

// lookupRef returns the target of a reference, or nil.
func (d *document) lookupRef(ref string) jsontext.Value {
	target, err := d.findNode(ref, new(maxRefDepth))
	if err != nil {
		return nil
	}
	return target.raw
}

// applySelfURL makes the $self of an OpenAPI 3.2 document the base of its references. If that is on another origin than the document,
// from which no file is fetched, relative references are still resolved against the document's URL.
func (d *document) applySelfURL() {
	text := formatScalar(d.lookupRef("#/$self"))
	selfURL, err := url.Parse(text)
	if err != nil || text == "" || d.isSwagger || d.hasVersion(legacyVersions...) {
		return
	}
	if d.files != nil {
		if selfURL = d.files.rootURL.ResolveReference(selfURL); selfURL.User == nil && egress.IsSameOrigin(d.files.rootURL, selfURL) {
			d.files.rootURL = selfURL
		}
	}
	d.selfURL = selfURL
}

// isSelfURL reports whether the location of a reference names the document by its $self.
func (d *document) isSelfURL(location string) bool {
	if d.selfURL == nil {
		return false
	}
	target, err := d.selfURL.Parse(location)
	return err == nil && target.String() == d.selfURL.String()
}

// findNode returns the target of ref. A pointer that passes through another reference follows it, and decrements remainingHops.
// The caller prefixes an error with the reference.
func (d *document) findNode(ref string, remainingHops *int) (n *node, err error) {
	location, fragment, _ := strings.Cut(ref, "#")
	pointer, err := url.PathUnescape(fragment)
	switch {
	case err != nil, !strings.HasPrefix(pointer, "/") && (pointer != "" || location == ""):
		return nil, errNoTarget
	case location == "", d.isSelfURL(location):
		n = d.root
	case d.files == nil:
		return nil, errors.New("names another file, which requires a documentUrl")
	case !d.allowNewFeature():
		return nil, errNoTarget
	default:
		if n, err = d.files.loadFile(location); err != nil {
			return nil, err
		}
	}
	for name := range jsontext.Pointer(pointer).Tokens() {
		for n.getChild(name) == nil {
			next := n.getChild("$ref")
			if *remainingHops--; next == nil || *remainingHops < 0 || !d.allowNewFeature() {
				return nil, errNoTarget
			}
			if n, err = d.findNode(formatScalar(next.raw), remainingHops); err != nil {
				return nil, err
			}
		}
		n = n.getChild(name)
	}
	return n, nil
}

// resolveRefs follows a chain of references, and returns its final target.
func (d *document) resolveRefs(raw jsontext.Value) (jsontext.Value, error) {
	for range maxRefDepth {
		ref := getRef(raw)
		if ref == "" {
			return raw, nil
		}
		target, err := d.findNode(ref, new(maxRefDepth))
		if err != nil {
			return nil, fmt.Errorf("the reference %.200s %w", ref, err)
		}
		raw = target.raw
	}
	return nil, errors.New("its references form a cycle")
}

// resolveMembers returns the members of the final target of raw, or nil if that is not an object.
func (d *document) resolveMembers(raw jsontext.Value) object {
	target, _ := d.resolveRefs(raw)
	return decodeMembers(target)
}

// decodeResolved decodes raw after resolving its references.
func (d *document) decodeResolved(raw jsontext.Value, destination any) error {
	raw, err := d.resolveRefs(raw)
	if err != nil {
		return err
	}
	err = json.Unmarshal(raw, destination, allowDuplicateNames)
	if typeErr, ok := errors.AsType[*json.SemanticError](err); ok {
		return fmt.Errorf("the document has a value of the wrong type at …%s", typeErr.JSONPointer)
	}
	return err
}
