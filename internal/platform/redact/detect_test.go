package redact

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCardNumberDetector(t *testing.T) {
	assertTextsFiltered(t, FilterConfig{Detectors: []string{KindCardNumber}},
		"«4111111111111111», «4242 4242 4242 4242» 12/26 123, card:«5555-5555-5555-4444».",
		"«3782 822463 10005» «378282246310005» «3056 930902 5904» «6011111111111117» «3530111333300000» «2223003122003222» «6205500000000000004» «4222222222222»",
		"2027 «4111 1111 1111 1111»\n«4111\u00a01111\u00a01111\u00a01111»\t«4111111111111111».0 card_«4111.1111.1111.1111»",
		"?card=«4111%201111%201111%201111»&a=1",
		`{"«4111111111111111»": ‹4111111111111111›, "b": "«\u0034111111111111111»"}`,
		"4111111111111112 1111111111111117 41111111111111110000 a4111111111111111 4111111111111111f 0.4111111111111111 1799294000006",
	)
}

func TestEmailDetector(t *testing.T) {
	assertTextsFiltered(t, FilterConfig{Detectors: []string{KindEmail}},
		"Mail <«a.b+tag@mail.example.co.uk»>, '«o'brien@example.com»' or «jörg@bücher.example».",
		"mailto:«a@example.com»?cc=«b%40example.org»",
		"@handle icon@2x.png react@18.2.0 pkg@v1.2.3-rc.final git@github.com:a/b root@localhost",
	)
}

func TestSecretDetector(t *testing.T) {
	key := "sk_live_" + strings.Repeat("a1", 12)
	assertTextsFiltered(t, FilterConfig{Detectors: []string{KindSecret}},
		"Use «"+key+"» or «AKIA"+strings.Repeat("A", 16)+"» here",
		"Authorization: Bearer «abcdef0123456789»\nDB_PASSWORD=«hunter22»\npassword: «swordfish»\napi_key = '«abcd»'",
		"postgres://app:«hunter22»@db/x «eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2lnbmF0dXJl»",
		`{"password": ‹"hunter22"›, "apiKeys": [‹"abcd"›], "otp": ‹123456›, "env": [{"name": "API_KEY", "value": ‹"abcd"›}, {"name": "HOME", "value": "/root"}]}`,
		`{"nextPageToken": "abcdefgh", "cursor": "eyJpZCI6MTIzNDU2Nzg5fQ==", "tokens": 123456, "cookie": "^0.7.1", "auth": "none", "password": {"type": "string"}, "token": "[REDACTED]"}`,
		"?page_token=abcdefgh Bearer authentication\ntoken = getToken(ctx)\npassword: string;\nAPI_KEY=${API_KEY}\nsecret = other",
	)
}

// A random number passes the Luhn check with a probability of 10%. The issuer's prefix and length reject most of those.
func TestCardNumberDetectorRarelyMatchesIdentifiers(t *testing.T) {
	const sampleCount = 10_000
	random := rand.New(rand.NewPCG(1, 2))
	getSeconds := func() int64 { return 1_600_000_000 + random.Int64N(300_000_000) }
	for _, kind := range []struct {
		name     string
		maxCount int
		generate func() string
	}{
		{"timestamps", 0, func() string {
			return fmt.Sprintf("%d%03d, %[1]d%06[3]d, %[1]d%09[4]d", getSeconds(), random.IntN(1e3), random.IntN(1e6), random.IntN(1e9))
		}},
		{"compact dates", 0, func() string {
			return fmt.Sprintf("20%02d%02d%02d%06d", random.IntN(40), 1+random.IntN(12), 1+random.IntN(28), random.IntN(235959))
		}},
		{"Snowflake IDs", 0, func() string { return fmt.Sprint((getSeconds()-1_420_070_400)*1000<<22 | random.Int64N(1<<22)) }},
		{"UUIDs", 0, func() string {
			return fmt.Sprintf("%08x-%04x-4%03x-8%03x-%012x", random.Uint32(), random.IntN(1<<16), random.IntN(1<<12), random.IntN(1<<12), random.Int64N(1<<48))
		}},
		{"floats", 0, func() string { return fmt.Sprint(random.Float64() * 1000) }},
		{"phone numbers", 0, func() string {
			return fmt.Sprintf("+49 %d %04d %04d", 100+random.IntN(900), random.IntN(1e4), random.IntN(1e4))
		}},
		{"random 63-bit integers", 200, func() string { return fmt.Sprint(random.Int64()) }},
		{"random 16-digit numbers", 500, func() string { return fmt.Sprintf("%016d", random.Int64N(1e16)) }},
	} {
		matchCount := 0
		for range sampleCount {
			matchCount += len(findCardNumbers([]byte(kind.generate())))
		}
		t.Logf("%s: %d of %d", kind.name, matchCount, sampleCount)
		assert.LessOrEqual(t, matchCount, kind.maxCount, kind.name)
	}
}

// fuzzDetector checks that find returns valid spans, and finds value on its own line after any text.
func fuzzDetector(f *testing.F, find findFunc, value string) {
	f.Add("a=1 " + value)
	f.Add(`password: {"x@y.z": '4111 1111-`)
	f.Fuzz(func(t *testing.T, prefix string) {
		text := []byte(prefix + "\n\n" + value)
		spans := findInEncodedText(text, maxEncodingDepth, find)
		for _, s := range spans {
			require.True(t, 0 <= s.start && s.start < s.end && s.end <= len(text), "%v", s)
		}
		require.False(t, strings.HasSuffix(string(appendMasked(nil, text, spans)), value[len(value)-4:]))
	})
}

func FuzzCardNumberDetector(f *testing.F) { fuzzDetector(f, findCardNumbers, "4111 1111 1111 1111") }
func FuzzEmailDetector(f *testing.F)      { fuzzDetector(f, findEmailAddresses, "user@example.com") }
func FuzzSecretDetector(f *testing.F) {
	fuzzDetector(f, findCredentials, "ghp_"+strings.Repeat("a1", 18))
}
