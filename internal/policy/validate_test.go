package policy_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/policy"
)

func TestValidateRejectsInvalidPolicies(t *testing.T) {
	const (
		unsafePatternMessage = "Tool policy fieldMatches includes an unsafe regular expression"
		invalidRateMessage   = "Rate-limit policy config requires positive numeric limit and windowSeconds"
	)
	newBlockRule := func(conditions string) rule { return rule{kind: "block", conditions: conditions} }
	newRateLimitRule := func(config string) rule { return rule{kind: "rate_limit", config: config} }
	for _, c := range []struct {
		rule    rule
		kind    apierror.Kind
		message string
	}{
		{exactTrustRule, apierror.KindUnprocessable, "Trust rules are managed through the trust-rule promotion and revoke endpoints"},
		{rule{kind: "redact"}, apierror.KindUnprocessable, "Tool policy type 'redact' is not supported at runtime"},
		{rule{kind: "validate"}, apierror.KindUnprocessable, "Tool policy type 'validate' is not supported at runtime"},
		{rule{kind: "allow", config: `{"limit":1}`}, apierror.KindUnprocessable, "does not support config"},
		{newRateLimitRule(``), apierror.KindUnprocessable, invalidRateMessage},
		{newRateLimitRule(`{"limit":0,"windowSeconds":1}`), apierror.KindUnprocessable, invalidRateMessage},
		{newRateLimitRule(`{"limit":"5","windowSeconds":1}`), apierror.KindUnprocessable, invalidRateMessage},
		{newRateLimitRule(`{"limit":5}`), apierror.KindUnprocessable, invalidRateMessage},
		{newRateLimitRule(`{"limit":5,"windowSeconds":9999999999}`), apierror.KindUnprocessable, "must be at most"},
		{newRateLimitRule(`{"limit":5,"windowSeconds":1,"keyBy":["planet"]}`), apierror.KindInvalid, "config.keyBy must list only"},
		{newRateLimitRule(`{"limit":5,"windowSeconds":1,"burst":2}`), apierror.KindInvalid, "config.burst is not a known field"},
		{rule{kind: "require_approval", config: `{"expiresInSeconds":0}`}, apierror.KindInvalid, "config.expiresInSeconds must be a whole number"},
		{rule{kind: "require_approval", config: `{"onlyIfAllowed":"yes"}`}, apierror.KindInvalid, "must be true or false"},
		{allowRule.withSelectors(`{"toolname":"x"}`), apierror.KindInvalid, "selectors.toolname is not a known field"},
		{allowRule.withSelectors(`{"toolName":" "}`), apierror.KindInvalid, "selectors.toolName must be a string"},
		{allowRule.withSelectors(`{"toolName":null}`), apierror.KindInvalid, "selectors.toolName must be a string"},
		{allowRule.withSelectors(`{"toolName":["x"]}`), apierror.KindInvalid, "selectors.toolName must be a string"},
		{allowRule.withSelectors(`{"toolNames":[]}`), apierror.KindInvalid, "selectors.toolNames must be a list"},
		{allowRule.withSelectors(`{"toolNames":"x"}`), apierror.KindInvalid, "selectors.toolNames must be a list"},
		{blockRule.withSelectors(`{"toolNames":["drop","delete_*"]}`), apierror.KindInvalid, "selectors.toolNames is compared exactly"},
		{blockRule.withSelectors(`{"applicationKey":"*"}`), apierror.KindInvalid, "selectors.applicationKey is compared exactly"},
		{allowRule.withSelectors(`{"agentId":"me"}`), apierror.KindInvalid, "selectors.agentId must be a UUID"},
		{allowRule.withSelectors(`{"riskLevels":["severe"]}`), apierror.KindInvalid, "selectors.riskLevels must be one of"},
		{allowRule.withSelectors(`{"actorType":"robot"}`), apierror.KindInvalid, "selectors.actorType must be one of"},
		{newBlockRule(`{}`), apierror.KindInvalid, "conditions must not be empty"},
		{newBlockRule(`{"weather":{"sunny":true}}`), apierror.KindInvalid, "conditions.weather is not a known field"},
		{newBlockRule(`{"actor":{}}`), apierror.KindInvalid, "conditions.actor must not be empty"},
		{newBlockRule(`{"actor":{"toolName":"x"}}`), apierror.KindInvalid, "conditions.actor.toolName is not a known field"},
		{newBlockRule(`{"risk":{"levels":[]}}`), apierror.KindInvalid, "conditions.risk.levels must be a list"},
		{newBlockRule(`{"timeWindow":{"startAt":"Monday"}}`), apierror.KindInvalid, "startAt must be a time"},
		{newBlockRule(`{"timeWindow":{"daysOfWeekUtc":[7]}}`), apierror.KindInvalid, "from 0 to 6"},
		{newBlockRule(`{"timeWindow":{"startAt":"2030-01-02T00:00:00Z","endAt":"2030-01-01T00:00:00Z"}}`), apierror.KindInvalid, "must not be before startAt"},
		{newBlockRule(`{"args":{"fieldMatches":{"a":"(a+)+"}}}`), apierror.KindUnprocessable, unsafePatternMessage},
		{blockRule.withArgumentConditions(`{"fieldMatches":{"a":"(x|a*){2}"}}`), apierror.KindUnprocessable, unsafePatternMessage},
		{blockRule.withArgumentConditions(`{"fieldMatches":{"a":"(a)\\1"}}`), apierror.KindUnprocessable, unsafePatternMessage},
		{blockRule.withArgumentConditions(`{"fieldMatches":{"a":"` + strings.Repeat("a", 257) + `"}}`), apierror.KindUnprocessable, unsafePatternMessage},
		{blockRule.withArgumentConditions(`{"fieldMatches":{"a":"[a"}}`), apierror.KindUnprocessable, "is not a valid regular expression"},
		{blockRule.withArgumentConditions(`{"fieldAbove":{"a":1}}`), apierror.KindInvalid, "fieldAbove is not one of"},
		{blockRule.withArgumentConditions(`{"fieldEquals":{}}`), apierror.KindInvalid, "fieldEquals must not be empty"},
		{blockRule.withArgumentConditions(`{"fieldEquals":{"a..b":1}}`), apierror.KindInvalid, "must name a field"},
		{blockRule.withArgumentConditions(`{"fieldExists":["` + strings.Repeat("a", 121) + `"]}`), apierror.KindInvalid, "must name a field"},
		{blockRule.withArgumentConditions(`{"fieldIn":{"a":[]}}`), apierror.KindInvalid, "must be a list of 1 to 100"},
		{blockRule.withArgumentConditions(`{"fieldLessThan":{"a":"5"}}`), apierror.KindInvalid, "must be a number"},
		{blockRule.withArgumentConditions(`{"fieldLessThan":{"a":1e99999}}`), apierror.KindInvalid, "must have an exponent within"},
	} {
		err := buildPolicies(c.rule)[0].Validate()
		if assert.ErrorContains(t, err, c.message, c.rule) {
			assert.Equal(t, c.kind, apierror.From(err).Kind, c.rule)
		}
	}
}

func TestFindUnreachable(t *testing.T) {
	greaterThan := func(n string) string { return `{"fieldGreaterThan":{"n":` + n + `}}` }
	weekendRule := rule{kind: "block", conditions: `{"timeWindow":{"daysOfWeekUtc":[0,6]}}`}
	for name, c := range map[string]struct {
		first, second rule
		isUnreachable bool
	}{
		"no selectors":             {allowRule, blockRule.withSelectors(`{"toolName":"x"}`), true},
		"a longer list":            {blockRule.withSelectors(`{"toolNames":["x","y"]}`), allowRule.withSelectors(`{"toolName":"x","agentId":"$agent"}`), true},
		"a shorter list":           {blockRule.withSelectors(`{"toolName":"x"}`), allowRule.withSelectors(`{"toolNames":["x","y"]}`), false},
		"a risk condition":         {rule{kind: "allow", conditions: `{"risk":{"isWrite":true}}`}, approvalRule.withSelectors(`{"riskLevel":"destructive"}`), true},
		"a lower bound":            {approvalRule.withArgumentConditions(greaterThan("100")), blockRule.withArgumentConditions(greaterThan("1000")), true},
		"a higher bound":           {blockRule.withArgumentConditions(greaterThan("1000")), approvalRule.withArgumentConditions(greaterThan("100")), false},
		"a pattern over a value":   {approvalRule.withArgumentConditions(`{"fieldMatches":{"a":"^x"}}`), blockRule.withArgumentConditions(`{"fieldEquals":{"a":"xy"}}`), true},
		"another field":            {approvalRule.withArgumentConditions(`{"fieldExists":["a"]}`), blockRule.withArgumentConditions(`{"fieldExists":["b"]}`), false},
		"a time window":            {weekendRule, allowRule, false},
		"the same time window":     {weekendRule, weekendRule, true},
		"a later trust rule":       {approvalRule, exactTrustRule, true},
		"a later rate limit":       {allowRule, rateLimitRule, false},
		"an earlier rate limit":    {rateLimitRule, allowRule, false},
		"an earlier onlyIfAllowed": {approvalIfAllowedRule, allowRule, false},
	} {
		for _, savedID := range []int{100, 101} {
			warnings := policy.FindUnreachable(buildPolicies(c.first, c.second), newTestID(savedID))
			if assert.Equal(t, c.isUnreachable, len(warnings) == 1, name) && c.isUnreachable {
				assert.Equal(t, newTestID(101), warnings[0].PolicyID)
				assert.Equal(t, newTestID(100), warnings[0].ShadowedBy)
			}
		}
	}
}
