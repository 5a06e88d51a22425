package policy

import (
	"cmp"
	"encoding/json/jsontext"
	"slices"
	"strings"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
)

// rule is a compiled policy.
type rule struct {
	criteria
	compileErr error // if set, the rule denies every call that its valid selectors match
	rateLimit  *rateLimitConfig
	budget     *budget
	trust      *Trust

	dataFlowAction DataFlowMode // set only for a data_flow policy
	resultFilter   *redact.Filter

	approvalConfig
	index int // in the order of evaluation
	*Policy
}

// Validate returns an error if the policy routes must not save p.
func (p Policy) Validate() error {
	if p.Type == TypeTrustRule {
		return apierror.Unprocessable("Trust rules are managed through the trust-rule promotion and revoke endpoints")
	}
	r := compileRule(&p, newFieldTree())
	err := r.compileErr
	for _, c := range r.constraints {
		if c.attribute == toolName || c.attribute == applicationKey {
			err = cmp.Or(err, RejectWildcard(c.source, c.values...))
		}
	}
	return err
}

// RejectWildcard rejects names that contain "*". Names are compared exactly, so a block policy on "delete_*" would block no call.
func RejectWildcard(path string, names ...string) error {
	if slices.ContainsFunc(names, func(name string) bool { return strings.Contains(name, "*") }) {
		return apierror.InvalidField(path, "is compared exactly, so * matches nothing: name each one, or select by connection or risk level")
	}
	return nil
}

// ListReferences returns the IDs in the policy's selectors and conditions, and its approver groups, grouped by key, such as "agentId".
func (p Policy) ListReferences() map[string][]ids.UUID {
	references, r := map[string][]ids.UUID{}, compileRule(&p, newFieldTree())
	if r.quorum != nil && len(r.quorum.ListNamedGroupIDs()) > 0 {
		references[groupID.String()] = r.quorum.ListNamedGroupIDs()
	}
	for _, c := range r.constraints {
		for _, value := range c.values {
			if key := c.attribute.String(); c.attribute.isID() {
				references[key] = append(references[key], ids.UUID(value))
			}
		}
	}
	return references
}

// compileRules compiles policies, and returns them in the order of evaluation.
func compileRules(policies []Policy, fields *fieldTree) []*rule {
	policies = slices.Clone(policies)
	slices.SortFunc(policies, func(a, b Policy) int {
		return cmp.Or(cmp.Compare(a.Priority, b.Priority), cmp.Compare(a.Position, b.Position), a.CreatedAt.Compare(b.CreatedAt), cmp.Compare(a.ID, b.ID))
	})
	rules := make([]*rule, len(policies))
	for i := range policies {
		rules[i] = compileRule(&policies[i], fields)
		rules[i].index = i
	}
	return rules
}

func compileRule(p *Policy, fields *fieldTree) *rule {
	r := &rule{Policy: p}
	configErr := r.parseConfig()
	selectors, selectorsErr := parseSelectors(p.Selectors)
	conditions, conditionsErr := parseConditions(p.Conditions, fields)
	if err := cmp.Or(configErr, selectorsErr, conditionsErr); err != nil {
		return &rule{Policy: p, compileErr: err, criteria: criteria{constraints: selectors}}
	}
	r.criteria = conditions
	r.constraints = append(selectors, conditions.constraints...)
	return r
}

func (r *rule) parseConfig() (err error) {
	config := jsonapi.CoalesceObject(r.Config)
	switch r.Type {
	case TypeAllow, TypeBlock:
		err = requireEmptyConfig(r.Type, config)
	case TypeRequireApproval:
		r.approvalConfig, err = parseApprovalConfig(r.Policy, config)
	case TypeBudget:
		r.budget, err = compileBudget(config)
	case TypeRateLimit:
		r.rateLimit, err = parseRateLimitConfig(config)
	case TypeDataFlow:
		r.dataFlowAction, err = parseDataFlowConfig(config)
	case TypeResultFilter:
		r.resultFilter, err = parseResultFilter(config)
	case TypeTrustRule:
		r.trust, err = parseTrust(config)
	default:
		err = apierror.Unprocessable("Tool policy type '%s' is not supported at runtime", r.Type)
	}
	return err
}

// matchHashAndArguments is matchArguments, preceded by the comparison of a trust rule's argument hash.
func (r *rule) matchHashAndArguments(args argumentSource) (matchResult, *predicate) {
	if r.trust != nil && !r.trust.ArgumentFilters.AllowAny && !args.hasHash(r.trust.ArgumentFilters.ExactHash) {
		return mismatched, nil
	}
	return r.matchArguments(args)
}

// MintToolName is the tool name under which rules evaluate a request for a connection token. It is not in any catalog.
const MintToolName = "connection_token.mint"

func isMintToolName(name string) bool {
	return name == MintToolName || strings.HasSuffix(name, "."+MintToolName)
}

// Usage lists the tool names and argument fields that a policy references, for comparison with the catalog.
type Usage struct {
	ToolNames []string // in selectors, without MintToolName
	// UpstreamToolNames are those that conditions.expression compares with tool.name.
	UpstreamToolNames []string
	Fields            []FieldUsage

	toolConstraints []constraint
}

// FieldUsage is one condition on the arguments.
type FieldUsage struct {
	Path         string
	Operands     []jsontext.Value // none for fieldExists and fieldAbsent
	InExpression bool
}

// ParseUsage reads the policy's selectors and conditions. It ignores Type and Config.
func (p Policy) ParseUsage() (usage Usage) {
	r := compileRule(&Policy{Type: TypeAllow, Selectors: p.Selectors, Conditions: p.Conditions}, newFieldTree())
	for _, c := range r.constraints {
		if c.attribute >= applicationID {
			usage.toolConstraints = append(usage.toolConstraints, c)
		}
		if c.attribute == toolName {
			usage.ToolNames = append(usage.ToolNames, slices.DeleteFunc(slices.Clone(c.values), isMintToolName)...)
		}
	}
	for _, condition := range r.predicates {
		if condition.program != nil {
			usage.UpstreamToolNames = slices.DeleteFunc(condition.program.ListComparedToolNames(), isMintToolName)
			for _, path := range condition.program.ListArgumentPaths() {
				usage.Fields = append(usage.Fields, FieldUsage{Path: path, InExpression: true})
			}
			continue
		}
		field := FieldUsage{Path: condition.field.path}
		for _, operand := range condition.operands {
			field.Operands = append(field.Operands, operand.raw)
		}
		usage.Fields = append(usage.Fields, field)
	}
	return usage
}

// SelectsTool reports whether the policy matches calls of t for some caller.
func (u Usage) SelectsTool(t *Tool) bool {
	var attributes callAttributes
	attributes.setTool(t)
	return findUnmetConstraint(u.toolConstraints, &attributes) == nil
}
