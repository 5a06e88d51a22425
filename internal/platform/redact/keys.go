package redact

import (
	"slices"
	"strings"
)

var (
	// A name that ends in one of referenceWords denotes metadata about a secret, and not its value.
	referenceWords = strings.Fields(`id ids ref refs prefix policy name names type kind count url uri endpoint version
		selector at seconds ttl fields path enabled limit length mode method scope scopes status usage budget`)
	// secretSubstrings match anywhere in a name, including across word boundaries.
	secretSubstrings = strings.Fields(`password passwd passphrase apikey privatekey accesskey secretkey signingkey
		encryptionkey masterkey subscriptionkey authorization credential cookie connectionstring`)
	// secretSuffixes match at the end of a word: authtoken matches, but tokenizer and secretary do not.
	secretSuffixes = strings.Fields(`token secret secrets bearer jwt`)
	// secretLastWords match only as the last word of a name.
	secretLastWords = strings.Fields(`auth pwd pass otp`)
	// "tokens" denotes credentials after one of tokenQualifiers. Otherwise it usually denotes language model tokens.
	tokenQualifiers = strings.Fields(`access refresh auth api session id`)
)

// secretNameTrigrams is a prefilter that contains the first trigram of each secret keyword. Most names contain none of them.
var secretNameTrigrams = func() (table [1 << 15]bool) {
	for _, word := range slices.Concat(secretSubstrings, secretSuffixes, secretLastWords) {
		table[getFirstTrigram(word)] = true
	}
	return table
}()

// shiftTrigram shifts the byte next into trigram. A trigram packs the low five bits of three bytes, so it is case-insensitive for letters.
func shiftTrigram(trigram uint16, next byte) uint16 {
	return (trigram<<5 | uint16(next&31)) & (1<<15 - 1)
}

func getFirstTrigram(word string) uint16 {
	return shiftTrigram(shiftTrigram(shiftTrigram(0, word[0]), word[1]), word[2])
}

// IsSecretKey reports whether a field, parameter or header with this name is likely to contain a secret.
func IsSecretKey(name string) bool { return isSecretName([]byte(name)) }

func isSecretName(name []byte) bool {
	var trigram uint16
	for _, c := range name {
		if isLower(c) || isUpper(c) {
			if trigram = shiftTrigram(trigram, c); secretNameTrigrams[trigram] {
				return hasSecretWords(string(name))
			}
		}
	}
	return false
}

func hasSecretWords(name string) bool {
	var buffer [8]string
	words := appendWords(buffer[:0], name)
	last := words[len(words)-1]
	if slices.Contains(referenceWords, last) {
		return false
	}
	if last == "tokens" && (len(words) == 1 || slices.Contains(tokenQualifiers, words[len(words)-2])) {
		return true
	}
	joined := strings.Join(words, "")
	return slices.Contains(secretLastWords, last) ||
		slices.ContainsFunc(secretSubstrings, func(part string) bool { return strings.Contains(joined, part) }) ||
		slices.ContainsFunc(words, func(word string) bool {
			return slices.ContainsFunc(secretSuffixes, func(suffix string) bool { return strings.HasSuffix(word, suffix) })
		})
}

// appendWords splits name, in any case style, into lowercase words, and appends them to words.
func appendWords(words []string, name string) []string {
	start := 0
	for i := 0; i <= len(name); i++ {
		letter := i < len(name) && (isLower(name[i]) || isUpper(name[i]))
		if letter && !startsCamelWord(name, i) {
			continue
		}
		if i > start {
			words = append(words, strings.ToLower(name[start:i]))
		}
		if start = i; !letter {
			start++
		}
	}
	return words
}

// startsCamelWord reports whether name[i] starts a word. It is true for the T of accessToken and the second T of JWTToken, and false for the D of tokenIDs.
func startsCamelWord(name string, i int) bool {
	if i == 0 || !isUpper(name[i]) {
		return false
	}
	return isLower(name[i-1]) || i+2 < len(name) && isLower(name[i+1]) && isLower(name[i+2])
}

func isLower(c byte) bool { return 'a' <= c && c <= 'z' }
func isUpper(c byte) bool { return 'A' <= c && c <= 'Z' }
func isAlnum(c byte) bool { return isLower(c) || isUpper(c) || '0' <= c && c <= '9' }
