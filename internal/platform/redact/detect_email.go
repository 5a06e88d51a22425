package redact

import (
	"bytes"
	"regexp"
	"slices"
	"strings"
	"unicode"
)

// fileExtensions end names such as icon@2x.png. None is a top-level domain.
var fileExtensions = strings.Fields(`png jpg jpeg gif svg webp ico js css json html txt yaml yml tgz gz service`)

// versionPattern matches the start of the version in a name such as package@v1.2.3-rc.final.
var versionPattern = regexp.MustCompile(`^v?\d+\.\d+\.\d`)

// findEmailAddresses returns the spans of addresses with an unquoted local part, and a domain that ends in a top-level domain.
func findEmailAddresses(text []byte) (spans []span) {
	for separator := findNextByte(text, 0, '@'); separator < len(text); separator = findNextByte(text, separator+1, '@') {
		before, after := text[:separator], text[separator+1:]
		localPart := bytes.TrimLeft(before[len(bytes.TrimRightFunc(before, isLocalPartRune)):], ".'")
		domain := trimToTopLevelDomain(after[:len(after)-len(bytes.TrimLeftFunc(after, isDomainRune))])
		if len(localPart) > 0 && len(domain) > 0 && !versionPattern.Match(domain) && string(localPart) != "git" { // git@host is an SSH remote
			spans = append(spans, span{separator - len(localPart), separator + 1 + len(domain)})
		}
	}
	return spans
}

// trimToTopLevelDomain removes trailing labels until the last one can be a top-level domain. It returns nil if none can.
func trimToTopLevelDomain(domain []byte) []byte {
	for dot := bytes.LastIndexByte(domain, '.'); dot > 0; dot = bytes.LastIndexByte(domain, '.') {
		label := domain[dot+1:]
		letters := label[:len(label)-len(bytes.TrimLeftFunc(label, unicode.IsLetter))]
		switch {
		case slices.Contains(fileExtensions, string(label)):
		case hasPrefixFold(label, "xn--"):
			return domain
		case len(letters) >= 2:
			return domain[:dot+1+len(letters)]
		}
		domain = domain[:dot]
	}
	return nil
}

func isDomainRune(r rune) bool {
	return unicode.IsLetter(r) || unicode.IsDigit(r) || unicode.IsMark(r) || r == '.' || r == '-'
}

func isLocalPartRune(r rune) bool { return isDomainRune(r) || strings.ContainsRune("_%+'", r) }
