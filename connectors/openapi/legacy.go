package openapi

import (
	"reflect"

	"toolgate/connectors"
)

// A tool is quarantined when its definition changes, so the importer can still generate the definitions of the releases that
// had no external references, cookie parameters, allowReserved or file objects. The catalog retains a reviewed one of those.

// legacyVersions are the document versions that those releases imported.
var legacyVersions = []string{"3.0", "3.1"}

// legacyMode is the state of an import that generates legacy definitions.
type legacyMode struct {
	isLegacy       bool
	usesNewFeature bool
}

// allowNewFeature must guard everything that changes the definition generated for a document with one of legacyVersions.
// It returns false while legacy definitions are generated.
func (m *legacyMode) allowNewFeature() bool {
	m.usesNewFeature = true
	return !m.isLegacy
}

// importWithLegacyDefinitions imports doc in legacy mode, and again with all features if that omitted anything.
func (u *upstream) importWithLegacyDefinitions(doc *document, credential connectors.Credential) ([]importedOperation, error) {
	doc.legacyMode = legacyMode{isLegacy: doc.hasVersion(legacyVersions...)}
	operations, err := newImporter(u, doc, credential).importOperations()
	if err != nil || !doc.isLegacy || !doc.usesNewFeature {
		return operations, err
	}
	doc.isLegacy = false
	im := newImporter(u, doc, credential)
	im.legacyDefinitions = map[string]toolDefinition{}
	for _, o := range operations {
		if o.err == nil {
			im.legacyDefinitions[o.label], im.usedNames[o.definition.Name] = o.definition, true
		}
	}
	return im.importOperations()
}

// attachLegacyDefinition adds the operation's legacy definition if it differs. It uses that definition if there is no other.
func (im *importer) attachLegacyDefinition(o importedOperation) importedOperation {
	legacy, hasLegacy := im.legacyDefinitions[o.label]
	switch {
	case !hasLegacy:
	case o.err != nil:
		o.definition, o.err = legacy, nil
	default:
		legacy.MediaTypes, legacy.Annotations.Route.mediaTypes = o.definition.MediaTypes, o.definition.MediaTypes
		if !reflect.DeepEqual(legacy, o.definition) {
			o.definition.Legacy = &legacy
		}
	}
	return o
}
