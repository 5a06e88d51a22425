package redact

import (
	"slices"
)

const (
	minCardDigits = 13
	maxCardDigits = 19
)

// cardSeparators are written between the groups of a card number: ASCII characters, then non-breaking and thin spaces, and dashes.
var cardSeparators = []string{" - ", "  ", " ", "-", ".", "\u00a0", "\u2009", "\u202f", "\u2010", "\u2011", "\u2013"}

// issuerRange is a range of prefixes of equal length, with the lengths of the numbers that are issued in it.
type issuerRange struct {
	first, last string
	lengths     []int
}

var issuerRanges = []issuerRange{
	{"4", "4", []int{13, 16, 19}},                        // Visa
	{"51", "55", []int{16}}, {"2221", "2720", []int{16}}, // Mastercard
	{"34", "34", []int{15}}, {"37", "37", []int{15}}, // American Express
	{"300", "305", []int{14, 16}}, {"36", "36", []int{14, 16}}, {"38", "39", []int{14, 16}}, // Diners Club
	{"6011", "6011", []int{16, 19}}, {"644", "659", []int{16, 19}}, // Discover
	{"3528", "3589", []int{16, 19}},                  // JCB
	{"62", "62", []int{16, 17, 18, 19}},              // UnionPay
	{"2200", "2205", []int{16}},                      // Mir
	{"50", "50", []int{16}}, {"56", "58", []int{16}}, // Maestro, Elo, RuPay, Verve
	{"60", "60", []int{16}}, {"63", "63", []int{16}}, {"81", "82", []int{16}},
	{"67", "67", []int{16, 18, 19}},
}

// findCardNumbers returns the spans of payment card numbers: an issuer's prefix and length, and a valid Luhn checksum.
func findCardNumbers(text []byte) (spans []span) {
	for start := 0; start+minCardDigits <= len(text); start++ {
		if !isDecimalDigit(text[start]) {
			continue
		}
		isFraction := start >= 2 && text[start-1] == '.' && isDecimalDigit(text[start-2])
		if (start == 0 || !isAlnum(text[start-1])) && !isFraction {
			if length := matchCardNumber(text[start:]); length > 0 {
				spans = append(spans, span{start, start + length}) // the next may overlap it, if this one starts in a preceding number
			}
		}
		start = skipWhile(text, start, isDecimalDigit)
	}
	return spans
}

// matchCardNumber returns the length of the longest card number at the start of text, or 0.
// The number is one run of digits, or a group of 4 digits followed by groups of up to 6, of which only the last has fewer than 3.
func matchCardNumber(text []byte) (length int) {
	digits := make([]byte, 0, maxCardDigits)
	for start := 0; ; {
		end := skipWhile(text[:min(len(text), start+maxCardDigits+1)], start, isDecimalDigit)
		groupLength := end - start
		if groupLength == 0 || len(digits)+groupLength > maxCardDigits || start > 0 && groupLength > 6 {
			return length
		}
		digits = append(digits, text[start:end]...)
		if (end == len(text) || !isAlnum(text[end])) && isCardNumber(digits) {
			length = end
		}
		if start == 0 && groupLength != 4 || groupLength < 3 {
			return length
		}
		index := slices.IndexFunc(cardSeparators, func(separator string) bool { return hasPrefix(text[end:], separator) })
		if index < 0 {
			return length
		}
		start = end + len(cardSeparators[index])
	}
}

func isCardNumber(digits []byte) bool {
	return len(digits) >= minCardDigits && hasLuhnChecksum(digits) && slices.ContainsFunc(issuerRanges, func(r issuerRange) bool {
		prefix := string(digits[:len(r.first)])
		return r.first <= prefix && prefix <= r.last && slices.Contains(r.lengths, len(digits))
	})
}

func hasLuhnChecksum(digits []byte) bool {
	sum := 0
	for i, c := range digits {
		digit := int(c - '0')
		if (len(digits)-i)%2 == 0 {
			digit = digit*2%10 + digit/5
		}
		sum += digit
	}
	return sum%10 == 0
}

func isDecimalDigit(c byte) bool { return '0' <= c && c <= '9' }
