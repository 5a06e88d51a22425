// Package webhook sends JSON POST requests that are signed as Standard Webhooks specifies, and computes their retry delays.
package webhook

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/base64"
	"io"
	mathrand "math/rand/v2"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/vault"
)

const (
	requestTimeout = 20 * time.Second
	maxRetryDelay  = time.Hour
	retryPeriod    = 72 * time.Hour
)

// RotationOverlap is how long after a rotation requests are also signed with the previous secret.
const RotationOverlap = 24 * time.Hour

// InternalErrorMessage is the Attempt.TransportError of a request that a permanent error prevented.
const InternalErrorMessage = "An internal error prevented the request. Toolgate's log has the cause"

// NewSecret returns a random signing key, and its encoding for Standard Webhooks libraries.
func NewSecret() (key []byte, secret string) {
	key = make([]byte, 32)
	_, _ = rand.Read(key) // never fails
	return key, "whsec_" + base64.StdEncoding.EncodeToString(key)
}

// SelectSecretsSQL selects the columns of a table of webhooks as the array sealed_secrets: the current secret, and the previous one until it expires.
const SelectSecretsSQL = `array_remove(ARRAY[sealed_secret, CASE WHEN previous_secret_expires_at > now() THEN sealed_previous_secret END], NULL) AS sealed_secrets`

// UnsealKeys returns the signing keys in sealedSecrets, a result of SelectSecretsSQL.
func UnsealKeys(keys *vault.Keys, aad string, sealedSecrets [][]byte) (signingKeys [][]byte, _ error) {
	for _, sealed := range sealedSecrets {
		key, err := keys.Unseal(aad, sealed)
		if err != nil && signingKeys == nil {
			return nil, err
		} else if err == nil { // a corrupt previous secret must not block the secret that replaced it
			signingKeys = append(signingKeys, key)
		}
	}
	return signingKeys, nil
}

// ParseHost validates a webhook URL and returns its host. Any other part of the URL may be a secret.
func ParseHost(rawURL string) (string, error) {
	target, err := url.Parse(rawURL)
	if err != nil || target.User != nil {
		return "", apierror.InvalidField("url", "must be an http or https URL without a user name or password")
	}
	return target.Host, nil
}

// Post is one JSON request to a webhook.
type Post struct {
	ID, URL          string
	Keys             [][]byte // each key adds a signature; with none, the request is unsigned
	Body             []byte
	PreviousAttempts int
}

// Attempt is the result of one Post.Send. It is also the details of an audit event.
type Attempt struct {
	Status         int           `json:"status,omitzero"`
	TransportError string        `json:"problem,omitzero"` // set if Status is 0
	Attempts       int           `json:"attempts"`
	ResponseBody   []byte        `json:"-"` // the first 4 KiB
	RetryAfter     time.Duration `json:"-"` // from the Retry-After header
}

// Send makes one attempt. It returns an error only if the request could not be built; a failed request is reported in Attempt.
func (p Post) Send(ctx context.Context, client *egress.Client) (Attempt, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, p.URL, bytes.NewReader(p.Body))
	if err == nil && len(p.Keys) > 0 {
		err = p.addSignatures(request.Header)
	}
	if err != nil {
		return Attempt{}, err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := client.Do(request)
	if err != nil {
		return Attempt{TransportError: err.Error(), Attempts: p.PreviousAttempts + 1}, nil
	}
	defer func() { _ = response.Body.Close() }()
	body, _ := io.ReadAll(io.LimitReader(response.Body, 4<<10)) // only the status determines success
	seconds, _ := strconv.ParseUint(response.Header.Get("Retry-After"), 10, 16)
	return Attempt{Status: response.StatusCode, Attempts: p.PreviousAttempts + 1, ResponseBody: body, RetryAfter: time.Duration(seconds) * time.Second}, nil
}

func (p Post) addSignatures(headers http.Header) error {
	now, signatures := time.Now(), make([]string, len(p.Keys))
	for i, key := range p.Keys {
		signer, err := standardwebhooks.NewWebhookRaw(key)
		if err == nil {
			signatures[i], err = signer.Sign(p.ID, now, p.Body)
		}
		if err != nil {
			return err
		}
	}
	headers.Set(standardwebhooks.HeaderWebhookID, p.ID)
	headers.Set(standardwebhooks.HeaderWebhookTimestamp, strconv.FormatInt(now.Unix(), 10))
	headers.Set(standardwebhooks.HeaderWebhookSignature, strings.Join(signatures, " "))
	return nil
}

// IsAccepted reports whether the response status is 2xx.
func (a Attempt) IsAccepted() bool { return a.Status/100 == 2 }

// GetRetryDelay returns the delay before the next attempt: 1 s, doubled after each attempt or raised to Retry-After, up to maxRetryDelay.
// It adds up to a fifth as jitter, so that the requests that failed in one outage are not retried together.
// It returns 0, for no retry, after a 2xx or 410 response, and when retryPeriod has passed since queuedAt.
func (a Attempt) GetRetryDelay(queuedAt time.Time) time.Duration {
	if a.IsAccepted() || a.Status == http.StatusGone || time.Since(queuedAt) > retryPeriod {
		return 0
	}
	delay := min(max(time.Second<<min(a.Attempts-1, 12), a.RetryAfter), maxRetryDelay)
	return delay + mathrand.N(delay/5)
}
