package authserver

import (
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/semaphore"

	"toolgate/internal/platform/egress"
)

// Limits for client ID metadata documents.
const (
	maxDocumentBytes     = 16 << 10
	documentTimeout      = 10 * time.Second
	maxCachedDocuments   = 256
	maxConcurrentFetches = 16
	minDocumentTTL       = time.Minute
	maxDocumentTTL       = time.Hour
)

// documentCache fetches and caches client ID metadata documents. Only the request of a signed-in user causes a fetch.
type documentCache struct {
	egress  *egress.Client
	entries *lru.Cache[string, cachedDocument]
	fetches *semaphore.Weighted
}

type cachedDocument struct {
	metadata  ClientMetadata
	expiresAt time.Time
}

func newDocumentCache(client *egress.Client) *documentCache {
	entries, _ := lru.New[string, cachedDocument](maxCachedDocuments) // fails only for a size below 1
	return &documentCache{egress: client, entries: entries, fetches: semaphore.NewWeighted(maxConcurrentFetches)}
}

// findClient returns the client whose document is at documentURL. Errors are not cached.
func (c *documentCache) findClient(ctx context.Context, documentURL string) (Client, error) {
	parsed, err := url.Parse(documentURL)
	if err != nil || !isDocumentURL(parsed) || strings.Contains(documentURL, "#") {
		return Client{}, errUnknownClient
	}
	document, isCached := c.entries.Get(documentURL)
	if !isCached || time.Now().After(document.expiresAt) {
		if document, err = c.fetchDocument(ctx, documentURL); err != nil {
			return Client{}, newOAuthError("invalid_client", "The client's metadata document at %s cannot be used: %s", parsed.Host, err)
		}
		c.entries.Add(documentURL, document)
	}
	return Client{ClientMetadata: document.metadata, DocumentHost: parsed.Host}, nil
}

func isDocumentURL(u *url.URL) bool {
	hasDotSegment := slices.ContainsFunc(strings.Split(u.Path, "/"), func(segment string) bool { return segment == "." || segment == ".." })
	return u.Scheme == "https" && u.Hostname() != "" && isVisibleASCII(u.Host) && u.User == nil && len(u.Path) > 1 && !hasDotSegment
}

// fetchDocument follows no redirect, so that the host on the consent page is the one that served the document.
func (c *documentCache) fetchDocument(ctx context.Context, documentURL string) (document cachedDocument, err error) {
	ctx, cancel := context.WithTimeout(ctx, documentTimeout)
	defer cancel()
	if c.fetches.Acquire(ctx, 1) != nil {
		return document, errors.New("too many documents are being fetched")
	}
	defer c.fetches.Release(1)
	request, err := egress.NewRequest(ctx, http.MethodGet, documentURL, nil, nil, http.Header{"Accept": {"application/json"}})
	if err != nil {
		return document, err
	}
	response, err := c.egress.Do(request)
	if err != nil {
		return document, err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		return document, fmt.Errorf("the response has status %d", response.StatusCode)
	}
	body, err := egress.ReadBody(response, maxDocumentBytes)
	if err != nil {
		return document, err
	}
	document.expiresAt = time.Now().Add(parseDocumentTTL(response.Header.Get("Cache-Control")))
	document.metadata, err = parseDocument(documentURL, body)
	return document, err
}

func parseDocument(documentURL string, body []byte) (ClientMetadata, error) {
	var document struct {
		ClientMetadata
		ClientID    string   `json:"client_id"`
		AuthMethod  string   `json:"token_endpoint_auth_method"`
		AuthMethods []string `json:"token_endpoint_auth_methods_supported"` // ChatGPT prefers private_key_jwt, and lists none here
	}
	switch err := json.Unmarshal(body, &document); {
	case err != nil:
		return ClientMetadata{}, errors.New("it is not a JSON object of client metadata")
	case document.ClientID != documentURL:
		return ClientMetadata{}, errors.New("its client_id differs from its URL")
	case document.AuthMethod != "" && !slices.Contains(append(document.AuthMethods, document.AuthMethod), publicClientAuthMethod):
		return ClientMetadata{}, errors.New("it does not support the token_endpoint_auth_method none")
	}
	return document.ClientMetadata, nil
}

// parseDocumentTTL returns the max-age of cacheControl, limited to the range from minDocumentTTL to maxDocumentTTL.
func parseDocumentTTL(cacheControl string) time.Duration {
	for directive := range strings.SplitSeq(strings.ToLower(cacheControl), ",") {
		if value, isMaxAge := strings.CutPrefix(strings.TrimSpace(directive), "max-age="); isMaxAge {
			seconds, _ := strconv.ParseInt(value, 10, 32) // 0 if invalid, and the largest int32 if out of range
			return min(max(time.Duration(seconds)*time.Second, minDocumentTTL), maxDocumentTTL)
		}
	}
	return minDocumentTTL
}
