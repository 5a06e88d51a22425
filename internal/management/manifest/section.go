package manifest

import (
	"context"
	"errors"

	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

const (
	statusActive   = "active"
	statusArchived = "archived"
)

// section maps one kind of object in the file to the service that stores it. T is the service's type for the object's fields.
type section[T any] interface {
	setSession(*session)
	getLayout() layout
	newDefault() T

	list(ctx context.Context) ([]storedObject[T], error)
	create(ctx context.Context, desired T) (ids.UUID, error)
	update(ctx context.Context, current storedObject[T], desired T) error
	remove(ctx context.Context, current storedObject[T]) error
	// getUpdateOrder is the sort key of an update. Updates with equal keys run in file order.
	getUpdateOrder(desired T) int
	// finishApply runs after all creates and updates of the section.
	finishApply(ctx context.Context) error

	// expandShorthand and applyShorthand convert from and to the abbreviations that only the file accepts.
	// In both, references are names rather than IDs.
	expandShorthand(*node)
	applyShorthand(*node)
	validate(*T) error
}

// baseSection provides the session and default implementations of the methods of section.
type baseSection[T any] struct{ *session }

func (b *baseSection[T]) setSession(s *session) { b.session = s }
func (*baseSection[T]) newDefault() T           { return jsonapi.NewWithDefaults[T]() }

func (*baseSection[T]) list(context.Context) ([]storedObject[T], error) {
	return nil, errors.ErrUnsupported
}
func (*baseSection[T]) update(context.Context, storedObject[T], T) error {
	return errors.ErrUnsupported
}
func (*baseSection[T]) create(context.Context, T) (ids.UUID, error)   { return "", errors.ErrUnsupported }
func (*baseSection[T]) remove(context.Context, storedObject[T]) error { return errors.ErrUnsupported }
func (*baseSection[T]) getUpdateOrder(T) int                          { return 0 }
func (*baseSection[T]) finishApply(context.Context) error             { return nil }
func (*baseSection[T]) expandShorthand(*node)                         {}
func (*baseSection[T]) applyShorthand(*node)                          {}
func (*baseSection[T]) validate(value *T) error                       { return jsonapi.Validate(value) }

// layout describes how the file represents a section.
type layout struct {
	listKey     string // top-level key, such as "policies"
	kind        string // singular name, such as "policy"
	nameKey     string // field that identifies an object, such as "name" or "key"
	apiKeyField string // the API's name for nameKey, unless that is "name"
	// subfield is set if the section handles only this field of objects that another section creates, such as a profile's bindings.
	subfield     string
	opaqueFields []string       // fields that contain no references
	itemDefaults map[string]any // default item for each list field of an object
	isPrunable   bool           // the section implements remove
}

// storedObject is the current state of an object in the database.
type storedObject[T any] struct {
	id          ids.UUID
	name        string
	value       T
	isArchived  bool // exported only if another object refers to it, and never pruned
	isImplicit  bool // not exported, because a file that omits it produces the same object
	isProtected bool // never pruned
}

// buildPatch includes only the fields that differ, so that the service validates and audits only those.
func buildPatch[T any](id ids.UUID, current, desired T) jsonapi.Patch[T] {
	return jsonapi.Patch[T]{ByID: jsonapi.ByID{ID: id}, Fields: diffFields(toTree(current), toTree(desired))}
}

func hasChanges(current, desired any) bool {
	return len(diffFields(toTree(current), toTree(desired))) > 0
}
