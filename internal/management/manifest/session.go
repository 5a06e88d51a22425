package manifest

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// session is the state that the sections share during one request, on either the pool or a transaction.
type session struct {
	services *Service
	actor    access.Actor
	sections []anyReconciler // in apply order: each refers only to objects of earlier sections
	names    *nameIndex
	isExport bool

	root     *node                  // the parsed file
	lines    map[objectKey]int      // line number of each object in the file
	previews map[string]toolPreview // by connection key

	members             map[string]identity.Member    // by email address
	connections         map[string]catalog.Connection // by key
	createdConnections  map[ids.UUID]bool
	deferredConnections []catalog.Connection   // their tools can be discovered only after the commit
	extraChanges        []Change               // discoveries and reorderings, which a diff of the fields does not show
	diffComments        map[objectKey][]string // lines to append to the diff of an object
	warnings            []Problem
}

func newSession(services *Service, actor access.Actor) *session {
	s := &session{services: services, actor: actor, names: newNameIndex(), createdConnections: map[ids.UUID]bool{}, diffComments: map[objectKey][]string{}}
	s.sections = []anyReconciler{
		newReconciler(s, &memberSection{}), newReconciler(s, &groupSection{}), newReconciler(s, &agentSection{}),
		newReconciler(s, &templateSection{}), newReconciler(s, &applicationSection{}), newReconciler(s, &connectionSection{}),
		newReconciler(s, &installSection{}), newReconciler(s, &toolSection{}), newReconciler(s, &profileSection{}),
		newReconciler(s, &gatewaySection{}), newReconciler(s, &bindingSection{}), newReconciler(s, &policySection{}), newReconciler(s, &grantSection{}),
		newReconciler(s, &agentGrantSection{}), newReconciler(s, &channelSection{}),
	}
	return s
}

func (s *session) getConfigVersion(ctx context.Context) (int64, error) {
	return db.QueryValue[int64](ctx, s.services.Pool, `SELECT config_version FROM companies WHERE id = $1`, s.actor.CompanyID)
}

func (s *session) addWarning(line int, format string, args ...any) {
	s.warnings = append(s.warnings, Problem{line, fmt.Sprintf(format, args...)})
}

// listTopLevelLayouts returns the layouts of the file's lists. It omits the sections that have a subfield.
func (s *session) listTopLevelLayouts() (layouts []layout) {
	for _, section := range s.sections {
		if l := section.getLayout(); l.subfield == "" {
			layouts = append(layouts, l)
		}
	}
	return layouts
}

// getSubfield returns key if a separate section handles that field of the objects in listKey, and "" otherwise.
func (s *session) getSubfield(listKey, key string) string {
	if slices.ContainsFunc(s.sections, func(r anyReconciler) bool { return r.getLayout().listKey == listKey && r.getLayout().subfield == key }) {
		return key
	}
	return ""
}

// indexFile sets s.root and s.lines. It validates the top-level structure: known keys, lists of mappings, and unique object names.
func (s *session) indexFile(root *node) error {
	s.root, s.lines = root, map[objectKey]int{}
	var problems []Problem
	addProblem := func(n *node, format string, args ...any) {
		problems = append(problems, Problem{n.line, fmt.Sprintf(format, args...)})
	}
	layouts, knownKeys := map[string]layout{testsKey: {}}, "version, "+companyKey
	for _, l := range s.listTopLevelLayouts() {
		layouts[l.listKey], knownKeys = l, knownKeys+", "+l.listKey
	}
	for _, field := range root.children {
		l, isList := layouts[field.key]
		switch {
		case strings.HasPrefix(field.key, "x-"), field.key == companyKey && field.kind == '{', field.key == "version" && field.text == "1":
			continue
		case field.key == "version":
			addProblem(field, "version must be 1")
			continue
		case field.key == companyKey:
			addProblem(field, "company must be a mapping")
			continue
		case !isList:
			addProblem(field, "%s is not a known key; use %s or %s, or the prefix x- for a key that only defines anchors", field.key, knownKeys, testsKey)
			continue
		case field.kind != '[' && field.kind != 'n':
			addProblem(field, "%s must be a list", field.key)
			continue
		}
		for _, item := range field.children {
			switch key := (objectKey{l.kind, item.getString(l.nameKey)}); {
			case item.kind != '{':
				addProblem(item, "each item of %s must be a mapping", field.key)
			case field.key == testsKey:
			case key.name == "":
				addProblem(item, "each item of %s requires a %s that is a string", field.key, l.nameKey)
			case s.lines[key] != 0:
				addProblem(item, "the %s is already defined on line %d", key, s.lines[key])
			default:
				s.lines[key] = item.line
			}
		}
	}
	if problems != nil {
		return newProblemsError(apierror.KindUnprocessable, problems...)
	}
	return nil
}

// loadExternalNames indexes the secrets, which a file can refer to but cannot define, and all users.
func (s *session) loadExternalNames(ctx context.Context) error {
	secrets, err := s.services.Secrets.List(ctx, s.actor, jsonapi.Paging{})
	if err != nil {
		return err
	}
	for _, secret := range secrets {
		s.names.add("secret", secret.Name, secret.ID)
	}
	list, err := s.services.Members.ListMembers(ctx, s.actor, jsonapi.Paging{})
	for _, member := range list.Members {
		if member.UserID != "" {
			s.names.add("user", *cmp.Or(member.Email, &member.Name), member.UserID)
		}
	}
	return err
}

func (s *session) loadConnections(ctx context.Context) error {
	list, err := s.services.Catalog.Connections.List(ctx, s.actor, jsonapi.Paging{})
	s.connections = map[string]catalog.Connection{}
	for _, c := range list.Connections {
		s.connections[c.Key] = c
	}
	return err
}

func (s *session) loadSections(ctx context.Context) error {
	if err := s.loadExternalNames(ctx); err != nil {
		return err
	}
	for _, section := range s.sections {
		if err := section.load(ctx); err != nil {
			return err
		}
	}
	return nil
}

// reconcile changes the stored configuration to match the file, and sets the changes, test results and warnings in result.
func (s *session) reconcile(ctx context.Context, prune bool, result *Result) (err error) {
	if err := s.loadSections(ctx); err != nil {
		return err
	}
	before := s.renderObjects(true)
	clear(s.names.referenceLines)
	if err := applyCompany(ctx, s); err != nil {
		return err
	}
	for _, section := range s.sections {
		if err := section.apply(ctx); err != nil {
			return err
		}
	}
	if prune {
		for _, section := range slices.Backward(s.sections) {
			if err := section.prune(ctx); err != nil {
				return err
			}
		}
	}
	if err := s.loadSections(ctx); err != nil {
		return err
	}
	result.Changes = append(diffObjects(before, s.renderObjects(true)), s.extraChanges...)
	for i, change := range result.Changes {
		result.Changes[i].Diff = append(change.Diff, s.diffComments[objectKey{change.Kind, change.Name}]...)
	}
	// The snapshot caches of s.services may contain an intermediate state, so the checks use new ones.
	services := s.services.withTx(s.services.Pool)
	if result.Tests, err = runTests(ctx, s, services.DryRun); err != nil {
		return err
	}
	err = addRuleWarnings(ctx, s, services)
	result.Warnings = s.warnings
	return err
}

// renderObjects returns all loaded objects in the file's format, with their subfields merged in.
// It visits the sections in reverse order, so that every reference to an archived object is recorded before that object is reached.
func (s *session) renderObjects(includeArchived bool) (rendered []renderedObject) {
	subfields := map[objectKey][]*node{}
	for _, section := range slices.Backward(s.sections) {
		objects := section.render(includeArchived)
		if section.getLayout().subfield != "" {
			for _, o := range objects {
				subfields[o.objectKey] = append(o.fields.children, subfields[o.objectKey]...)
			}
			continue
		}
		for i, o := range objects {
			o.fields.children = append(o.fields.children, subfields[o.objectKey]...)
			objects[i].isImplicit = o.isImplicit && len(subfields[o.objectKey]) == 0
		}
		rendered = append(objects, rendered...)
	}
	return rendered
}
