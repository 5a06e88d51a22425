package policy

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"math"
	"strings"
	"time"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

var errRateConfig = apierror.Unprocessable("Rate-limit policy config requires positive numeric limit and windowSeconds")

// bucketAttributes maps each keyBy value to the attributes in its bucket key. Every counter is also scoped to the company.
var bucketAttributes = map[string][]attribute{
	"company": nil, "agent": {agentID}, "application": {applicationID}, "connection": {connectionID},
	"tool": {catalogEntryID}, "userId": {userID}, "tokenId": {tokenID},
}

type rateLimitConfig struct {
	limit, windowSeconds int
	keyBy                []string
}

func parseRateLimitConfig(raw jsontext.Value) (*rateLimitConfig, error) {
	r := &rateLimitConfig{keyBy: []string{"company", "agent", "connection", "tool"}}
	var readKey func(path, key string, value jsontext.Value) error
	readKey = func(path, key string, value jsontext.Value) (err error) {
		switch {
		case path == "config.rateLimit":
			err = forEachKey(path, value, readKey)
		case key == "limit":
			r.limit, _ = readValue[int](path, value, "")
		case key == "windowSeconds":
			r.windowSeconds, _ = readValue[int](path, value, "")
		case key == "keyBy":
			r.keyBy, err = parseKeyBy(path, value)
		default:
			err = newUnknownKeyError(path)
		}
		return err
	}
	err := forEachKey("config", raw, readKey)
	if min(r.limit, r.windowSeconds) <= 0 {
		return nil, errRateConfig
	}
	if max(r.limit, r.windowSeconds) > math.MaxInt32 {
		return nil, apierror.Unprocessable("Rate-limit policy limit and windowSeconds must be at most %d", math.MaxInt32)
	}
	return r, err
}

func parseKeyBy(path string, raw jsontext.Value) ([]string, error) {
	keys, err := readStrings(path, raw, true)
	for _, key := range keys {
		if _, ok := bucketAttributes[key]; !ok {
			return nil, apierror.InvalidField(path, "must list only company, agent, application, connection, tool, userId, tokenId")
		}
	}
	return keys, err
}

// buildBucketKey returns the key of the call's counter, such as "company|agent:<id>".
func buildBucketKey(keyBy []string, attributes *callAttributes) string {
	parts := make([]string, len(keyBy))
	for i, key := range keyBy {
		parts[i] = key
		for _, a := range bucketAttributes[key] {
			parts[i] += ":" + cmp.Or(attributes.values[a], "none")
		}
	}
	return strings.Join(parts, "|")
}

// TrustConfig is the config of a trust_rule policy.
type TrustConfig struct {
	TrustRule Trust `json:"trustRule"`
}

// Trust is a reusable approval, valid only for the tool version that was approved.
type Trust struct {
	SourceActionRequestID ids.UUID        `json:"sourceActionRequestId"`
	SourceInvocationID    string          `json:"sourceInvocationId"`
	SourceApprovalCount   int             `json:"sourceApprovalCount"`
	ApprovalThreshold     int             `json:"approvalThreshold"`
	ArgumentFilters       ArgumentFilters `json:"argumentFilters"`
	CatalogVersionHash    string          `json:"catalogVersionHash"`
	SchemaHash            string          `json:"schemaHash"`
	BatchApproval         jsontext.Value  `json:"batchApproval"`
	ExpiresAt             *time.Time      `json:"expiresAt"`
	Waiver                *Waiver         `json:"waiver,omitzero"`
	HitCount              int64           `json:"hitCount"`
	LastHitAt             *time.Time      `json:"lastHitAt"`
	RevokedAt             *time.Time      `json:"revokedAt"`
	RevocationReason      *string         `json:"revocationReason,omitzero"`
	RevokedByUserID       ids.UUID        `json:"revokedByUserId,omitzero"`
}

// ArgumentFilters selects the arguments that a trust rule matches: those with ExactHash, or any.
type ArgumentFilters struct {
	ExactHash string `json:"exactHash,omitzero"`
	AllowAny  bool   `json:"allowAny,omitzero"`
}

func parseTrust(raw jsontext.Value) (*Trust, error) {
	var config TrustConfig
	if err := json.Unmarshal(raw, &config); err != nil {
		return nil, err
	}
	if filters := config.TrustRule.ArgumentFilters; filters.AllowAny == (filters.ExactHash != "") {
		return nil, errors.New("argumentFilters must set exactly one of exactHash and allowAny")
	}
	return &config.TrustRule, nil
}

// isInactive reports whether the rule is revoked or expired at now. It returns false for a nil Trust.
func (t *Trust) isInactive(now time.Time) bool {
	return t != nil && (t.RevokedAt != nil || t.ExpiresAt != nil && !now.Before(*t.ExpiresAt))
}

func (t *Trust) matchesToolVersion(tool *Tool) bool {
	return t.CatalogVersionHash == tool.VersionHash && t.SchemaHash == tool.SchemaHash
}

func requireEmptyConfig(policyType string, raw jsontext.Value) error {
	return forEachKey("config", jsonapi.CoalesceObject(raw), func(string, string, jsontext.Value) error {
		return apierror.Unprocessable("Tool policy type '%s' does not support config", policyType)
	})
}
