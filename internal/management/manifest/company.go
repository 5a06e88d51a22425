package manifest

import (
	"context"

	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/jsonapi"
)

// companyKey is the top-level key of the company's settings. A file changes only the settings that it contains.
const companyKey = "company"

func (s *session) getCompany(ctx context.Context) (identity.Company, error) {
	return s.services.Companies.GetCompany(ctx, s.actor, jsonapi.None{})
}

// formatCompany returns the file's lines for the approvers setting, or "" for its default value.
// It omits the name, description and status, so that an export can be applied to another company.
func formatCompany(ctx context.Context, s *session) (string, error) {
	company, err := s.getCompany(ctx)
	if err != nil || company.Approvers == jsonapi.NewWithDefaults[identity.CompanyFields]().Approvers {
		return "", err
	}
	return "\n" + formatYAML(newObject(newObject(newString("approvers", company.Approvers)).withKey(companyKey))), nil
}

func applyCompany(ctx context.Context, s *session) error {
	source := s.root.get(companyKey)
	if source == nil {
		return nil
	}
	company, err := s.getCompany(ctx)
	if err != nil {
		return err
	}
	before, merged := toTree(company.CompanyFields), source.clone()
	for _, field := range before.children {
		merged.addIfAbsent(field)
	}
	var desired identity.CompanyFields
	if err := jsonapi.Unmarshal(jsonapi.MustMarshal(merged), &desired); err != nil || !hasChanges(company.CompanyFields, desired) {
		return annotateWithLine(source, err)
	}
	updated, err := s.services.Companies.UpdateCompany(ctx, s.actor, buildPatch(company.ID, company.CompanyFields, desired))
	if err != nil || !hasChanges(company.CompanyFields, updated.CompanyFields) {
		return annotateWithLine(source, err)
	}
	render := func(fields identity.CompanyFields) *node { // a diff omits the first field, which identifies the object
		return newObject(append([]*node{newString("id", string(company.ID))}, toTree(fields).children...)...)
	}
	s.extraChanges = append(s.extraChanges, newChange(ActionUpdate, objectKey{companyKey, company.Name}, render(company.CompanyFields), render(updated.CompanyFields)))
	return nil
}
