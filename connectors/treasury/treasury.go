// Package treasury is the connector of the built-in application whose only tool, charge, transfers coins from a user to an agent.
package treasury

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"

	"toolgate/connectors"
	"toolgate/internal/platform/jsonapi"
)

const chargeTool = `{
	"name": "charge",
	"title": "Charge coins",
	"description": "Ask the person in this direct conversation to pay you. The coins move only if they approve.",
	"inputSchema": {
		"type": "object",
		"properties": {
			"amount": {"type": "integer", "minimum": 1, "maximum": 1000000000000, "description": "Whole coins."},
			"reason": {"type": "string", "pattern": "\\S", "maxLength": 1000, "description": "What the person is paying for."}
		},
		"required": ["amount", "reason"],
		"additionalProperties": false
	},
	"annotations": {"readOnlyHint": false, "destructiveHint": false}
}`

// ChargeFunc moves amount coins from charge.PayerID to charge.AgentID in charge.Tx, at most once per transferID.
// It returns false and changes nothing if the payer's balance is less than amount.
type ChargeFunc func(ctx context.Context, charge *connectors.Charge, transferID string, amount int64) (isCharged bool, err error)

// NewKind returns the treasury connector.
func NewKind(charge ChargeFunc) connectors.Kind {
	return connectors.Kind{
		Transport: "builtin", ApplicationType: "builtin", ProviderType: "paperclip_self", BuiltInKey: "treasury", HasStaticTools: true, ChargesCoins: true,
		Open: func(connectors.Connection) (connectors.Upstream, error) { return upstream{charge}, nil },
	}
}

type upstream struct{ charge ChargeFunc }

func (upstream) GetDestination() string { return "treasury" }

func (upstream) ListTools(context.Context, connectors.Credential) ([]jsontext.Value, error) {
	return []jsontext.Value{jsontext.Value(chargeTool)}, nil
}

type chargeArguments struct {
	// Amount is a float64 because JSON Schema accepts 5.0 as an integer. It is exact up to the schema's maximum.
	Amount float64 `json:"amount"`
	Reason string  `json:"reason"`
}

func (u upstream) Call(ctx context.Context, call connectors.Call) (jsontext.Value, error) {
	var arguments chargeArguments
	if err := json.Unmarshal(call.Arguments, &arguments); err != nil {
		return nil, err
	}
	isCharged, err := u.charge(ctx, call.Charge, call.ProviderKey, int64(arguments.Amount))
	if err != nil {
		return nil, err
	}
	if !isCharged {
		return nil, &connectors.Failure{Effect: connectors.EffectErrorResponse, Code: "insufficient_funds", Message: "The user does not have enough coins."}
	}
	return jsonapi.Marshal(arguments)
}
