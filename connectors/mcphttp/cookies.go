package mcphttp

import (
	"cmp"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"toolgate/connectors"
)

// A session retains its most recent maxCookies cookies, and ignores one that is larger than maxCookieBytes.
const (
	maxCookies     = 20
	maxCookieBytes = 4096
)

// cookieJar stores the cookies of one session, with which a load balancer routes its requests. All of them go to one origin,
// so Domain and Path are ignored. Unlike net/http/cookiejar, it is bounded, and a task can store its contents.
type cookieJar struct {
	mu      sync.Mutex
	cookies []cookie
}

type cookie struct {
	Name      string    `json:"name"`
	Pair      string    `json:"pair"` // name=value, as the server sent it
	ExpiresAt time.Time `json:"expiresAt,omitzero"`
}

// storeCookies applies the Set-Cookie headers of resp to the exchange's session.
func (x *exchange) storeCookies(resp *http.Response) {
	for _, line := range resp.Header["Set-Cookie"] {
		parsed, err := http.ParseSetCookie(line)
		pair, _, _ := strings.Cut(line, ";")
		if err != nil || len(pair) > maxCookieBytes {
			continue
		}
		if parsed.MaxAge != 0 {
			parsed.Expires = time.Now().Add(time.Duration(min(parsed.MaxAge, 1<<31)) * time.Second)
		}
		if x.session.cookies == nil {
			x.session.cookies = &cookieJar{}
		}
		x.session.cookies.setCookie(cookie{parsed.Name, strings.TrimSpace(pair), parsed.Expires})
	}
}

func (j *cookieJar) setCookie(c cookie) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.cookies = append(slices.DeleteFunc(j.cookies, func(other cookie) bool { return other.Name == c.Name }), c)
	j.cookies = slices.Delete(j.cookies, 0, max(len(j.cookies)-maxCookies, 0))
}

// listCookies returns the unexpired cookies. j may be nil.
func (j *cookieJar) listCookies() []cookie {
	if j == nil {
		return nil
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(j.cookies), func(c cookie) bool { return !c.ExpiresAt.IsZero() && time.Until(c.ExpiresAt) <= 0 })
}

// addCookies returns the exchange's credential with the session's cookies. A configured cookie overrides one with the same name.
func (x *exchange) addCookies() connectors.Credential {
	credential, cookies := x.credential, x.session.cookies.listCookies()
	if len(cookies) == 0 {
		return credential
	}
	header := cmp.Or(credential.Headers.Get("Cookie"), x.policyHeaders.Get("Cookie"))
	configured, _ := http.ParseCookie(header) // nil if there is none
	for _, c := range cookies {
		if !slices.ContainsFunc(configured, func(other *http.Cookie) bool { return other.Name == c.Name }) {
			header += "; " + c.Pair
		}
	}
	if credential.Headers = credential.Headers.Clone(); credential.Headers == nil {
		credential.Headers = http.Header{}
	}
	credential.Headers.Set("Cookie", strings.TrimPrefix(header, "; "))
	return credential
}
