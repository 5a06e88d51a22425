package policy

import (
	"cmp"
	"strconv"
	"strings"
)

// An argument's exponent is clamped to maxExponent, which exceeds any rule's magnitude, so every comparison remains exact.
const (
	maxRuleMagnitude = 1000
	maxExponent      = 1 << 40
)

// decimal is the exact value of a JSON number: sign × 0.digits × 10^magnitude. It is never expanded, so 1e999999999 takes constant space.
type decimal struct {
	digits    string // no leading or trailing zeros
	magnitude int64
	sign      int8
	epsilon   int8 // -1 or 1 for a value infinitesimally smaller or larger, used in searches
}

func parseDecimal(text string) decimal {
	text, negative := strings.CutPrefix(text, "-")
	var exponent int64
	if index := strings.IndexAny(text, "eE"); index >= 0 {
		exponent, _ = strconv.ParseInt(text[index+1:], 10, 64) // on overflow, ParseInt returns the nearest int64
		text, exponent = text[:index], min(max(exponent, -maxExponent), maxExponent)
	}
	integerPart, fraction, _ := strings.Cut(text, ".")
	digits := strings.TrimLeft(integerPart+fraction, "0")
	if digits == "" {
		return decimal{}
	}
	d := decimal{sign: 1, digits: strings.TrimRight(digits, "0"), magnitude: exponent + int64(len(digits)-len(fraction))}
	if negative {
		d.sign = -1
	}
	return d
}

func (d *decimal) compare(other *decimal) int {
	switch {
	case d.sign != other.sign:
		return cmp.Compare(d.sign, other.sign)
	case d.magnitude != other.magnitude:
		return int(d.sign) * cmp.Compare(d.magnitude, other.magnitude)
	case d.digits != other.digits:
		return int(d.sign) * strings.Compare(d.digits, other.digits)
	default:
		return cmp.Compare(d.epsilon, other.epsilon)
	}
}
