package manifest

import (
	"context"
	"regexp"
	"slices"

	"toolgate/internal/configuration/catalog"
	"toolgate/internal/management/mcpconfig"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

const (
	templatesKey   = "stdioTemplates"
	templateKind   = "stdio template"
	statusDisabled = "disabled"
)

type templateSpec struct {
	catalog.TemplateFields
	Status string `json:"status" validate:"oneof=active disabled"`
}

// SetDefaults implements jsonapi.Defaulter.
func (t *templateSpec) SetDefaults() { t.Status = statusActive }

// templateSection manages the approved stdio commands. The service requires an instance admin to approve one.
type templateSection struct {
	baseSection[templateSpec]
	statusByID map[string]string
}

func (*templateSection) getLayout() layout {
	return layout{listKey: templatesKey, kind: templateKind, nameKey: "templateId", apiKeyField: "templateId", isPrunable: true}
}

// list protects every template from a file that lacks templatesKey. A template whose args may contain a secret is never exported or pruned.
func (s *templateSection) list(ctx context.Context) (objects []storedObject[templateSpec], err error) {
	list, err := s.services.Catalog.Templates.List(ctx, s.actor, jsonapi.None{})
	s.statusByID = map[string]string{}
	for _, t := range list.Templates {
		hasSecret := mayContainSecret(t.Args)
		if hasSecret && s.isExport {
			s.addWarning(0, "the file omits the %s, because one of its args may be a secret; pass secrets in envKeys", objectKey{templateKind, t.TemplateID})
		}
		s.statusByID[t.TemplateID] = t.Status
		objects = append(objects, storedObject[templateSpec]{
			id: t.ID, name: t.TemplateID, value: templateSpec{t.TemplateFields, t.Status},
			isImplicit: hasSecret && s.isExport, isProtected: hasSecret || s.root.get(templatesKey) == nil,
		})
	}
	return objects, err
}

// absolutePathPattern matches a path with at least two segments.
var absolutePathPattern = regexp.MustCompile(`^(/[\w.@-]+){2,}/?$`)

// mayContainSecret reports whether an import would mask one of args. A random segment in an absolute path does not count.
func mayContainSecret(args []string) bool {
	args = slices.Clone(args)
	for i, arg := range args {
		args[i] = absolutePathPattern.ReplaceAllString(arg, "/absolute/path")
	}
	return !slices.Equal(args, mcpconfig.Server{Args: args}.MaskSecrets().Args)
}

// expandShorthand defaults status to the stored value, so that listing a withdrawn command does not approve it again.
func (s *templateSection) expandShorthand(n *node) {
	if status, exists := s.statusByID[n.getString("templateId")]; exists {
		n.addIfAbsent(newString("status", status))
	}
}

// create also replaces an existing template, and adds the sandbox grants to the template's change.
func (s *templateSection) create(ctx context.Context, desired templateSpec) (ids.UUID, error) {
	template, err := s.services.Catalog.Templates.Create(ctx, s.actor, catalog.NewTemplate{TemplateFields: desired.TemplateFields, Replace: true})
	if err != nil {
		return "", err
	}
	var comments []string
	for _, line := range template.ListGrantLines() {
		comments = append(comments, "  # "+line.Label+": "+line.Value)
	}
	s.diffComments[objectKey{templateKind, desired.TemplateID}] = comments
	return template.ID, s.applyStatus(ctx, desired)
}

func (s *templateSection) update(ctx context.Context, current storedObject[templateSpec], desired templateSpec) error {
	if desired.Status == statusDisabled && !hasChanges(current.value.TemplateFields, desired.TemplateFields) {
		return s.applyStatus(ctx, desired) // needs no instance admin
	}
	_, err := s.create(ctx, desired)
	return err
}

func (s *templateSection) applyStatus(ctx context.Context, desired templateSpec) (err error) {
	if desired.Status == statusDisabled {
		_, err = s.services.Catalog.Templates.Disable(ctx, s.actor, catalog.DisableTemplateRequest{TemplateID: desired.TemplateID})
	}
	return err
}

func (s *templateSection) remove(ctx context.Context, current storedObject[templateSpec]) error {
	_, err := s.services.Catalog.Templates.Delete(ctx, s.actor, catalog.TemplateRef{TemplateID: current.name})
	return err
}
