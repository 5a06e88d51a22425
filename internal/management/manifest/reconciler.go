package manifest

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// reconciler compares a section's stored objects with the file, and calls the section to create, update and remove them.
type reconciler[T any] struct {
	*session
	layout
	section section[T]
	current []storedObject[T]
}

// anyReconciler is a reconciler without its type parameter.
type anyReconciler interface {
	getLayout() layout
	getDefault() any
	load(ctx context.Context) error
	render(includeArchived bool) []renderedObject
	apply(ctx context.Context) error
	prune(ctx context.Context) error
}

func newReconciler[T any](s *session, section section[T]) *reconciler[T] {
	section.setSession(s)
	return &reconciler[T]{session: s, layout: section.getLayout(), section: section}
}

func (r *reconciler[T]) getLayout() layout { return r.layout }
func (r *reconciler[T]) getDefault() any   { return r.section.newDefault() }

func (r *reconciler[T]) load(ctx context.Context) (err error) {
	r.current, err = r.section.list(ctx)
	for _, o := range r.current {
		r.names.add(r.kind, o.name, o.id)
	}
	return err
}

// renderedObject is a storedObject in the file's format.
type renderedObject struct {
	objectKey
	fields                 *node
	isArchived, isImplicit bool
}

func (r *reconciler[T]) render(includeArchived bool) (objects []renderedObject) {
	defaults := toTree(r.section.newDefault())
	for _, o := range r.current {
		if o.isArchived && !includeArchived && !r.names.isReferenced(o.id) {
			continue
		}
		n := toTree(o.value)
		n.omitDefaults(defaults)
		for key, itemDefault := range r.itemDefaults {
			for _, item := range n.get(key).getChildren() {
				item.omitDefaults(toTree(itemDefault))
			}
		}
		r.names.replaceIDsWithNames(n, r.opaqueFields)
		if r.subfield == "" {
			n.deleteFunc(func(child *node) bool {
				return toFileKey(child.key) == r.nameKey || child.key == "name" && child.text == o.name
			})
			n.children = slices.Insert(n.children, 0, newString(r.nameKey, o.name))
		}
		r.section.applyShorthand(n)
		objects = append(objects, renderedObject{objectKey{r.kind, o.name}, n, o.isArchived, o.isImplicit})
	}
	return objects
}

// decode converts an object in the file to the service's type, and validates it like an API request.
func (r *reconciler[T]) decode(ctx context.Context, source *node) (T, error) {
	n, value := source.clone(), r.section.newDefault()
	n.deleteFunc(func(child *node) bool { return r.getSubfield(r.listKey, child.key) != r.subfield })
	if r.subfield == "" && r.nameKey != "name" {
		n.addIfAbsent(newString("name", source.getString(r.nameKey)))
		n.get(r.nameKey).key = r.apiKeyField
	}
	r.section.expandShorthand(n)
	if err := r.replaceNamesWithIDs(ctx, n, r.opaqueFields); err != nil {
		return value, err
	}
	for key, itemDefault := range r.itemDefaults {
		for _, item := range n.get(key).getChildren() {
			for _, field := range toTree(itemDefault).children {
				item.addIfAbsent(field)
			}
		}
	}
	fields, err := jsonapi.Marshal(n)
	if err != nil {
		return value, newLineError(source.line, "a field is set twice, under its name in the file and its name in the API")
	}
	if err = jsonapi.Unmarshal(fields, &value); err == nil {
		err = r.section.validate(&value)
	}
	return value, annotateWithLine(source, err)
}

// desiredObject is a decoded object from the file.
type desiredObject[T any] struct {
	source  *node
	value   T
	current storedObject[T] // zero if the object does not exist
}

// decodeAll decodes every object of the section, and reports all of their problems in one error.
func (r *reconciler[T]) decodeAll(ctx context.Context) (objects []desiredObject[T], err error) {
	currentByID := r.indexByID()
	var problems []Problem
	for _, source := range r.root.get(r.listKey).getChildren() {
		name := source.getString(r.nameKey)
		id, exists := r.names.byName[objectKey{r.kind, name}]
		value, err := r.decode(ctx, source)
		if exists && id == "" { // the name is ambiguous
			_, err = r.names.resolve(r.kind, name, source.line)
		}
		if objectProblems := GetProblems(err); objectProblems != nil {
			problems = append(problems, objectProblems...)
		} else if err != nil {
			return nil, err
		}
		objects = append(objects, desiredObject[T]{source, value, currentByID[id]})
	}
	if problems != nil {
		return nil, newProblemsError(apierror.KindUnprocessable, problems...)
	}
	return objects, nil
}

func (r *reconciler[T]) indexByID() map[ids.UUID]storedObject[T] {
	byID := make(map[ids.UUID]storedObject[T], len(r.current))
	for _, o := range r.current {
		byID[o.id] = o
	}
	return byID
}

func (r *reconciler[T]) apply(ctx context.Context) error {
	if err := r.load(ctx); err != nil { // an earlier section may have created objects of this kind
		return err
	}
	objects, err := r.decodeAll(ctx)
	if err != nil {
		return err
	}
	isNewOrUnchanged := func(o desiredObject[T]) bool { return o.current.id == "" || !hasChanges(o.current.value, o.value) }
	updates := slices.DeleteFunc(slices.Clone(objects), isNewOrUnchanged)
	slices.SortStableFunc(updates, func(a, b desiredObject[T]) int {
		return r.section.getUpdateOrder(a.value) - r.section.getUpdateOrder(b.value)
	})
	if err := r.updateAll(ctx, updates); err != nil {
		return err
	}
	for _, o := range objects {
		if o.current.id == "" {
			id, err := r.section.create(ctx, o.value)
			if err != nil {
				return annotateWithLine(o.source, err)
			}
			r.names.add(r.kind, o.source.getString(r.nameKey), id)
		}
	}
	return r.section.finishApply(ctx)
}

var errNoOpUpdate = errors.New("an update changed nothing")

// updateAll applies updates without writing a row or an audit event for a no-op. The service normalizes fields, so a no-op
// is detectable only after the update. If there is one, updateAll rolls back to a savepoint and retries the other updates.
func (r *reconciler[T]) updateAll(ctx context.Context, updates []desiredObject[T]) error {
	if len(updates) == 0 {
		return nil
	}
	savedNames := maps.Clone(r.names.byName)
	err := pgx.BeginFunc(ctx, r.services.Pool, func(pgx.Tx) error {
		for _, o := range updates {
			if err := r.section.update(ctx, o.current, o.value); err != nil {
				return annotateWithLine(o.source, err)
			}
		}
		if err := r.load(ctx); err != nil {
			return err
		}
		updated, updateCount := r.indexByID(), len(updates)
		updates = slices.DeleteFunc(updates, func(o desiredObject[T]) bool { return !hasChanges(o.current.value, updated[o.current.id].value) })
		if len(updates) < updateCount {
			return errNoOpUpdate
		}
		return nil
	})
	if errors.Is(err, errNoOpUpdate) {
		r.names.byName = savedNames
		return r.updateAll(ctx, updates)
	}
	return err
}

func (r *reconciler[T]) prune(ctx context.Context) error {
	if !r.isPrunable {
		return nil
	}
	if err := r.load(ctx); err != nil {
		return err
	}
	for _, o := range r.current {
		key := objectKey{r.kind, o.name}
		if r.lines[key] != 0 || o.isArchived || o.isProtected {
			continue
		}
		if line := r.names.referenceLines[o.id]; line != 0 {
			return newLineError(line, "this needs the %s, which is not in the file and so would be pruned", key)
		}
		if err := r.section.remove(ctx, o); err != nil {
			return annotateWithLine(cmp.Or(r.root.get(r.listKey), r.root), err)
		}
	}
	return nil
}
