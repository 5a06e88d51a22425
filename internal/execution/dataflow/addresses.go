package dataflow

import (
	"bytes"
	"encoding/json/jsontext"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"toolgate/internal/platform/ids"
)

const (
	// maxAddresses and maxScannedBytes bound the work for one result, or for the arguments of one call.
	maxAddresses    = 1000
	maxScannedBytes = 1 << 20
	maxAddressBytes = 2048
	// maxEncodingDepth is how many times a JSON string is decoded as JSON again. MCP servers often return JSON as text.
	maxEncodingDepth = 2
)

// The kinds of address.
const (
	kindEmail = "email"
	kindURL   = "url"
	kindHost  = "host"
)

// address is an email address, a URL or a URL's host, in a normal form. A URL has no scheme, port, query or fragment.
type address struct{ kind, text string }

// addressScanner collects distinct addresses in the order of their first occurrence.
type addressScanner struct {
	addresses      []address
	seen           map[address]bool
	remainingBytes int
}

// extractAddresses returns the addresses in the strings of document, including its keys. The cost is linear in its size.
func extractAddresses(document jsontext.Value) []address {
	if !bytes.Contains(document, []byte("@")) && !bytes.Contains(document, []byte(":/")) && !bytes.Contains(document, []byte(`\`)) {
		return nil
	}
	scanner := addressScanner{seen: map[address]bool{}, remainingBytes: maxScannedBytes}
	scanner.scanJSON(document, 0)
	return scanner.addresses
}

func (s *addressScanner) scanJSON(document []byte, encodingDepth int) {
	decoder := jsontext.NewDecoder(bytes.NewBuffer(document), jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	for s.remainingBytes > 0 && len(s.addresses) < maxAddresses {
		token, err := decoder.ReadToken()
		if err != nil {
			return
		}
		if token.Kind() != '"' {
			s.remainingBytes--
			continue
		}
		text := token.String()
		if encodingDepth < maxEncodingDepth && (strings.HasPrefix(text, "{") || strings.HasPrefix(text, "[")) && jsontext.Value(text).IsValid() {
			s.scanJSON([]byte(text), encodingDepth+1)
			continue
		}
		text = text[:min(len(text), s.remainingBytes)]
		s.remainingBytes -= len(text) + 1
		s.scanText(text)
	}
}

func (s *addressScanner) scanText(text string) {
	if !strings.Contains(text, "@") && !strings.Contains(text, "://") {
		return
	}
	for word := range strings.FieldsFuncSeq(text, isWordSeparator) {
		if before, after, isURL := strings.Cut(word, "://"); isURL {
			s.scanEmails(before)
			s.addURL(after[:min(len(after), maxAddressBytes)])
		} else {
			s.scanEmails(word)
		}
	}
}

func isWordSeparator(r rune) bool {
	return unicode.IsSpace(r) || strings.ContainsRune("\"'`<>()[]{}|\\,;*", r)
}

func isEmailSeparator(r rune) bool {
	return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("@._+-%", r)
}

// addURL adds a URL without its scheme, and its host.
func (s *addressScanner) addURL(withoutScheme string) {
	withoutScheme = strings.TrimRight(withoutScheme, ".:!?")
	authority, path := withoutScheme, ""
	if index := strings.IndexAny(withoutScheme, "/?#"); index >= 0 {
		authority, path = withoutScheme[:index], withoutScheme[index:]
	}
	if index := strings.IndexAny(path, "?#"); index >= 0 {
		path = path[:index]
	}
	parsed, err := url.Parse("//" + authority) // the path may have an invalid escape
	if err != nil || parsed.Hostname() == "" {
		return
	}
	host := strings.TrimSuffix(strings.ToLower(parsed.Hostname()), ".")
	s.addAddress(address{kindURL, host + strings.TrimRight(path, "/")})
	s.addAddress(address{kindHost, host})
}

func (s *addressScanner) scanEmails(word string) {
	if !strings.Contains(word, "@") {
		return
	}
	for candidate := range strings.FieldsFuncSeq(word, isEmailSeparator) {
		candidate = strings.Trim(candidate, "._-")
		if localPart, domain, _ := strings.Cut(candidate, "@"); localPart != "" && strings.Contains(domain, ".") && len(candidate) <= maxAddressBytes {
			s.addAddress(address{kindEmail, strings.ToLower(candidate)})
		}
	}
}

func (s *addressScanner) addAddress(a address) {
	if !s.seen[a] && len(s.addresses) < maxAddresses {
		s.addresses, s.seen[a] = append(s.addresses, a), true
	}
}

// hashAddress returns 63 bits of a keyed hash. It includes holderID, so that the hashes of two holders cannot be compared.
func (l Ledger) hashAddress(holderID ids.UUID, a address) int64 {
	hash, _ := strconv.ParseUint(l.Keys.HashStrings("address", string(holderID), a.kind, a.text)[:16], 16, 64) // 16 hexadecimal digits
	return int64(hash >> 1)
}

// hashNewAddresses returns the hashes of the addresses that are in outcome but not in arguments, and a hash of that set.
func (l Ledger) hashNewAddresses(r Receipt, outcome, arguments jsontext.Value) (hashes []int64, setHash int64) {
	addresses := extractAddresses(outcome)
	if len(addresses) == 0 {
		return nil, 0
	}
	argumentAddresses := extractAddresses(arguments)
	for _, a := range addresses {
		if !slices.Contains(argumentAddresses, a) {
			hash := l.hashAddress(r.HolderID, a)
			hashes, setHash = append(hashes, hash), setHash^hash
		}
	}
	return hashes, setHash
}
