package rules

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"reflect"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// maxPriority is the highest priority that a request may set. Reordering more than 100 policies exceeds it.
const maxPriority = 10_000

type Service struct {
	Pool db.Store
	// LoadTools returns the company's catalog. It may acquire its own database connection, so it must be called outside a transaction.
	LoadTools func(context.Context, access.Actor) ([]*catalog.Tool, error)
}

type PolicyFields struct {
	Name        string         `json:"name" validate:"name"`
	Description *string        `json:"description" validate:"omitnil,max=4000"`
	PolicyType  string         `json:"policyType" validate:"oneof=allow block require_approval rate_limit budget data_flow trust_rule result_filter redact validate"`
	Priority    int            `json:"priority" validate:"min=0"`
	Enabled     bool           `json:"enabled"`
	Shadow      bool           `json:"shadow"` // the policy is not enforced; its effects are only counted
	Selectors   jsontext.Value `json:"selectors" validate:"object"`
	Conditions  jsontext.Value `json:"conditions" validate:"object"`
	Config      jsontext.Value `json:"config" validate:"object"`
}

// SetDefaults implements jsonapi.Defaulter.
func (f *PolicyFields) SetDefaults() { f.Priority, f.Enabled = defaultPriority, true }

type CreateRequest struct {
	PolicyFields
	Priority *int `json:"priority" validate:"omitnil,min=0"` // if omitted, the policy is evaluated last
}

// hashBehavior returns a hash of the fields that affect decisions.
func (f PolicyFields) hashBehavior() string {
	f.Name, f.Description = "", nil
	f.Selectors, f.Config = jsonapi.CoalesceObject(f.Selectors), jsonapi.CoalesceObject(f.Config)
	return jsonapi.HashContent(f)
}

func (f PolicyFields) toDefinition() policy.Policy {
	return policy.Policy{Type: f.PolicyType, Selectors: f.Selectors, Conditions: f.Conditions, Config: f.Config}
}

// validate rejects a policy that the engine cannot compile. It checks the priority, approvers and referenced IDs only where they differ from old.
func (f PolicyFields) validate(ctx context.Context, q db.Querier, companyID ids.UUID, old PolicyFields) error {
	if f.Priority > maxPriority && f.Priority != old.Priority {
		return apierror.InvalidField("priority", "must be at most 10000")
	}
	if err := f.toDefinition().Validate(); err != nil {
		return err
	}
	if !bytes.Equal(f.Config, old.Config) || !bytes.Equal(f.Selectors, old.Selectors) {
		if err := validateApprovers(ctx, q, companyID, f.toDefinition()); err != nil {
			return err
		}
	}
	return References(f.toDefinition().ListReferences()).Subtract(old.toDefinition().ListReferences()).Validate(ctx, q, companyID)
}

// ValidateSelectors validates selectors as those of a new allow policy.
func ValidateSelectors(ctx context.Context, q db.Querier, companyID ids.UUID, selectors jsontext.Value) error {
	return PolicyFields{PolicyType: policy.TypeAllow, Selectors: selectors}.validate(ctx, q, companyID, PolicyFields{})
}

// Policy is a stored policy or trust rule.
type Policy struct {
	ID        ids.UUID `json:"id"`
	CompanyID ids.UUID `json:"companyId"`
	PolicyFields
	Position         int        `json:"-"`
	RuleUpdatedAt    time.Time  `json:"-"` // UpdatedAt, ignoring edits to Name and Description
	HitCount         int64      `json:"-"`
	LastHitAt        *time.Time `json:"-"`
	CreatedByAgentID ids.UUID   `json:"createdByAgentId" db:"-"`
	CreatedByUserID  ids.UUID   `json:"createdByUserId"`
	CreatedAt        time.Time  `json:"createdAt"`
	UpdatedAt        time.Time  `json:"updatedAt"`
}

var policyColumns = db.ListColumns[Policy]("policies")

// SavedPolicy is a policy with its warnings, and those of the policies that it makes unreachable.
type SavedPolicy struct {
	Policy
	Warnings []policy.Warning `json:"warnings"`
}

// PolicyList is a page of policies, in the order of evaluation.
type PolicyList struct {
	Policies []Policy `json:"policies"`
	jsonapi.Page
}

// ListPolicies returns a page of the company's policies, excluding trust rules.
func (s *Service) ListPolicies(ctx context.Context, actor access.Actor, in jsonapi.Paging) (PolicyList, error) {
	return listPolicies(ctx, s.Pool, actor.CompanyID, false, in)
}

func listPolicies(ctx context.Context, q db.Querier, companyID ids.UUID, trustRules bool, in jsonapi.Paging) (list PolicyList, err error) {
	after := Policy{ID: in.GetCursorArg(), PolicyFields: PolicyFields{Priority: -1}}
	if in.Cursor != "" {
		if after, err = findPolicy(ctx, q, companyID, in.Cursor, trustRules); apierror.IsNotFound(err) {
			return list, apierror.InvalidField("cursor", "names a policy that no longer exists")
		} else if err != nil {
			return list, err
		}
	}
	rows, err := db.QueryAll[Policy](ctx, q, `
		SELECT `+policyColumns+` FROM policies
		WHERE company_id = $1 AND (policy_type = 'trust_rule') = $2 AND (`+evaluationOrder+`) > ($3, $4, $5, $6)
		ORDER BY `+evaluationOrder+` LIMIT $7`, companyID, trustRules, after.Priority, after.Position, after.CreatedAt, after.ID, in.GetLimitArg())
	list.Policies, list.Page = jsonapi.Paginate(in, rows, func(p Policy) ids.UUID { return p.ID })
	return list, err
}

func findPolicy(ctx context.Context, q db.Querier, companyID, id ids.UUID, trustRule bool) (Policy, error) {
	entityName := "Policy"
	if trustRule {
		entityName = "Trust rule"
	}
	return db.QueryOne[Policy](ctx, q, entityName, `
		SELECT `+policyColumns+` FROM policies WHERE company_id = $1 AND id = $2 AND (policy_type = 'trust_rule') = $3`, companyID, id, trustRule)
}

func (s *Service) CreatePolicy(ctx context.Context, actor access.Actor, in CreateRequest) (SavedPolicy, error) {
	return s.SavePolicy(ctx, actor, "tool_policy.created", func(tx pgx.Tx, entry *audit.Entry) (Policy, error) {
		lastPriority, err := getLastPriority(ctx, tx, actor.CompanyID)
		if err != nil {
			return Policy{}, err
		}
		f := in.PolicyFields
		f.Priority = *cmp.Or(in.Priority, &lastPriority)
		if err := f.validate(ctx, tx, actor.CompanyID, PolicyFields{Priority: lastPriority}); err != nil {
			return Policy{}, err
		}
		created, err := insertPolicy(ctx, tx, actor, f)
		*entry = audit.Entry{ID: created.ID, After: created.PolicyFields}
		return created, err
	})
}

type DuplicateRequest struct {
	jsonapi.ByID
	Name string `json:"name" validate:"omitempty,name"`
}

// DuplicatePolicy creates a disabled copy of a policy, with the original's priority plus one. Its default name is "NAME copy", "NAME copy 2", and so on.
func (s *Service) DuplicatePolicy(ctx context.Context, actor access.Actor, in DuplicateRequest) (SavedPolicy, error) {
	return s.SavePolicy(ctx, actor, "tool_policy.duplicated", func(tx pgx.Tx, entry *audit.Entry) (Policy, error) {
		original, err := findPolicy(ctx, tx, actor.CompanyID, in.ID, false)
		if err != nil {
			return original, err
		}
		f := original.PolicyFields
		f.Name, f.Enabled, f.Priority = in.Name, false, f.Priority+1
		if f.Name == "" {
			baseName := fmt.Sprintf("%.150s copy", original.Name)
			if f.Name, err = db.FindUnusedName(ctx, tx, actor.CompanyID, baseName, " ", `SELECT name FROM policies WHERE company_id = $1`); err != nil {
				return original, err
			}
		}
		created, err := insertPolicy(ctx, tx, actor, f)
		*entry = audit.Entry{ID: created.ID, After: f}
		return created, err
	})
}

// AddPolicy validates and stores a policy within an audit.ChangeConfig.
func AddPolicy(ctx context.Context, tx pgx.Tx, actor access.Actor, f PolicyFields) (Policy, error) {
	if err := f.validate(ctx, tx, actor.CompanyID, PolicyFields{}); err != nil {
		return Policy{}, err
	}
	return insertPolicy(ctx, tx, actor, f)
}

func insertPolicy(ctx context.Context, tx pgx.Tx, actor access.Actor, f PolicyFields) (Policy, error) {
	created, err := db.QueryOne[Policy](ctx, tx, "Policy", `
		INSERT INTO policies (id, company_id, name, description, policy_type, priority, enabled, selectors, conditions, config, created_by_user_id, shadow)
		VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12) RETURNING `+policyColumns,
		ids.New(), actor.CompanyID, f.Name, f.Description, f.PolicyType, f.Priority, f.Enabled,
		jsonapi.CoalesceObject(f.Selectors), f.Conditions, f.Config, actor.UserID, f.Shadow)
	return created, mapNameConflict(err, f.Name)
}

func mapNameConflict(err error, name string) error {
	if db.IsConstraintViolation(err, "policy_name_taken") {
		return apierror.NameConflict("A policy named %q already exists", name)
	}
	return err
}

// SavePolicy runs change, which may return audit.ErrUnchanged, and returns the policy with its warnings. In a shared transaction
// it returns no warnings: the caller calls ListWarnings once, after its last change.
func (s *Service) SavePolicy(ctx context.Context, actor access.Actor, action string, change func(pgx.Tx, *audit.Entry) (Policy, error)) (SavedPolicy, error) {
	var tools []*catalog.Tool
	if !db.IsTx(s.Pool) {
		var err error
		if tools, err = s.LoadTools(ctx, actor); err != nil {
			return SavedPolicy{}, err
		}
	}
	return audit.ChangeConfigIfModified(ctx, s.Pool, actor, action, func(tx pgx.Tx, entry *audit.Entry) (SavedPolicy, error) {
		saved, changeErr := change(tx, entry)
		if changeErr != nil && !errors.Is(changeErr, audit.ErrUnchanged) || db.IsTx(s.Pool) {
			return SavedPolicy{Policy: saved}, changeErr
		}
		definition := saved.toDefinition()
		definition.ID, definition.Name = saved.ID, saved.Name
		policies, err := loadPolicies(ctx, tx, actor.CompanyID)
		if err != nil {
			return SavedPolicy{}, err
		}
		warnings, err := checkPolicies(ctx, tx, actor.CompanyID, tools, definition)
		return SavedPolicy{Policy: saved, Warnings: append(warnings, policy.FindUnreachable(policies, saved.ID)...)}, cmp.Or(err, changeErr)
	})
}

// UpdatePolicy applies a patch to a policy. A patch that changes no value writes nothing.
func (s *Service) UpdatePolicy(ctx context.Context, actor access.Actor, in jsonapi.Patch[PolicyFields]) (SavedPolicy, error) {
	return s.SavePolicy(ctx, actor, "tool_policy.updated", func(tx pgx.Tx, entry *audit.Entry) (Policy, error) {
		current, err := findPolicy(ctx, tx, actor.CompanyID, in.ID, false)
		if err != nil {
			return current, err
		}
		f, err := in.Apply(current.PolicyFields)
		if err != nil {
			return current, err
		}
		sameBehavior := f.hashBehavior() == current.hashBehavior()
		if sameBehavior && f.Name == current.Name && reflect.DeepEqual(f.Description, current.Description) {
			return current, audit.ErrUnchanged
		}
		if err := f.validate(ctx, tx, actor.CompanyID, current.PolicyFields); err != nil {
			return current, err
		}
		*entry = audit.Entry{ID: in.ID, Before: current.PolicyFields, After: f}
		updated, err := db.QueryOne[Policy](ctx, tx, "Policy", `
			UPDATE policies SET name = $3, description = $4, policy_type = $5, priority = $6, enabled = $7,
				selectors = $8, conditions = $9, config = $10, shadow = $11, updated_at = clock_timestamp(),
				rule_updated_at = CASE WHEN $12 THEN rule_updated_at ELSE clock_timestamp() END
			WHERE company_id = $1 AND id = $2 RETURNING `+policyColumns,
			actor.CompanyID, in.ID, f.Name, f.Description, f.PolicyType, f.Priority, f.Enabled, jsonapi.CoalesceObject(f.Selectors), f.Conditions, f.Config, f.Shadow, sameBehavior)
		return updated, mapNameConflict(err, f.Name)
	})
}

// DeleteApprovalPolicy deletes a policy that ListApprovalPolicies returned, within an audit.ChangeConfig.
func DeleteApprovalPolicy(ctx context.Context, tx pgx.Tx, id ids.UUID) error {
	_, err := tx.Exec(ctx, `DELETE FROM policies WHERE id = $1`, id)
	return err
}

// DeletePolicy deletes a policy and its rate counters, and returns the deleted policy.
func (s *Service) DeletePolicy(ctx context.Context, actor access.Actor, in jsonapi.ByID) (Policy, error) {
	return audit.ChangeConfig(ctx, s.Pool, actor, "tool_policy.deleted", func(tx pgx.Tx, entry *audit.Entry) (Policy, error) {
		deleted, err := db.QueryOne[Policy](ctx, tx, "Policy", `
			WITH deleted AS (DELETE FROM policies WHERE company_id = $1 AND id = $2 AND policy_type <> 'trust_rule' RETURNING *),
				counters AS (DELETE FROM rate_counters WHERE policy_id IN (SELECT id FROM deleted))
			SELECT `+policyColumns+` FROM deleted AS policies`, actor.CompanyID, in.ID)
		*entry = audit.Entry{ID: in.ID, Before: deleted.PolicyFields}
		return deleted, err
	})
}
