package policy

import (
	"cmp"
	"encoding/json/jsontext"
	"fmt"
	"math"
	"slices"

	exact "github.com/shopspring/decimal"

	"toolgate/internal/platform/apierror"
)

// A limit or an amount is less than 10^maxAmountDigits, and has at most maxAmountDigits fraction digits.
const maxAmountDigits = 18

var amountUpperBound = exact.New(1, maxAmountDigits)

// Amount is an exact decimal number. It is a string in JSON, so that no client rounds it.
type Amount string

func newAmount(value exact.Decimal) Amount { return Amount(value.String()) }

// toDecimal requires that a was produced by newAmount or by PostgreSQL. The empty Amount is zero.
func (a Amount) toDecimal() exact.Decimal { return exact.RequireFromString(cmp.Or(string(a), "0")) }

// GetRemainder returns a minus used, or zero if used is greater.
func (a Amount) GetRemainder(used Amount) Amount {
	return newAmount(exact.Max(a.toDecimal().Sub(used.toDecimal()), exact.Zero))
}

// BudgetConfig is the config of a budget policy, with its defaults applied.
type BudgetConfig struct {
	Amount        string   `json:"amount"` // an expression
	Limit         Amount   `json:"limit"`
	WindowSeconds int      `json:"windowSeconds"`
	KeyBy         []string `json:"keyBy"`      // "company", followed by the other keys in sorted order
	OnExceeded    Effect   `json:"onExceeded"` // Deny or RequireApproval
}

// ParseBudgetConfig validates every key of raw, but does not compile the expression.
func ParseBudgetConfig(raw jsontext.Value) (config BudgetConfig, err error) {
	err = forEachKey("config", raw, func(path, key string, value jsontext.Value) (err error) {
		switch key {
		case "amount":
			config.Amount, err = readValue[string](path, value, `an expression, such as "args.amount"`)
		case "limit":
			config.Limit, err = readBudgetLimit(path, value)
		case "windowSeconds":
			config.WindowSeconds, err = readInt(path, value, 1, math.MaxInt32)
		case "keyBy":
			config.KeyBy, err = parseKeyBy(path, value)
		case "onExceeded":
			if config.OnExceeded, err = readValue[Effect](path, value, ""); err != nil || config.OnExceeded != Deny && config.OnExceeded != RequireApproval {
				err = apierror.InvalidField(path, "must be deny or require_approval")
			}
		default:
			err = newUnknownKeyError(path)
		}
		return err
	})
	if err == nil && (config.Amount == "" || config.Limit == "" || config.WindowSeconds == 0) {
		err = apierror.InvalidField("config", "must have amount, limit and windowSeconds")
	}
	// The keys are normalized, so that saving them in another order does not start a new total.
	keys := slices.DeleteFunc(slices.Sorted(slices.Values(config.KeyBy)), func(key string) bool { return key == "company" })
	config.KeyBy = append([]string{"company"}, slices.Compact(keys)...)
	return config, err
}

func readBudgetLimit(path string, raw jsontext.Value) (Amount, error) {
	if raw.Kind() == kindNumber {
		// parseDecimal does not expand the exponent, so the range is checked before any arithmetic.
		d := parseDecimal(string(raw))
		if exponent := d.magnitude - int64(len(d.digits)); d.sign > 0 && d.magnitude <= maxAmountDigits && exponent >= -maxAmountDigits {
			return newAmount(exact.RequireFromString(d.digits).Shift(int32(exponent))), nil
		}
	}
	return "", apierror.InvalidField(path, fmt.Sprintf("must be a positive number with at most %d digits on each side of the decimal point", maxAmountDigits))
}
