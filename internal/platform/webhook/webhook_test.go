package webhook

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestGetRetryDelayDoublesUpToLimitAndStops(t *testing.T) {
	for name, tc := range map[string]struct {
		attempt       Attempt
		age, expected time.Duration
	}{
		"first failure":            {Attempt{Status: 500, Attempts: 1}, 0, time.Second},
		"fourth transport error":   {Attempt{Attempts: 4}, 0, 8 * time.Second},
		"limit":                    {Attempt{Status: 500, Attempts: 100}, 0, maxRetryDelay},
		"Retry-After":              {Attempt{Status: 429, Attempts: 1, RetryAfter: time.Minute}, 0, time.Minute},
		"Retry-After over limit":   {Attempt{Status: 429, Attempts: 1, RetryAfter: 2 * time.Hour}, 0, maxRetryDelay},
		"accepted":                 {Attempt{Status: 204, Attempts: 1}, 0, 0},
		"status 410":               {Attempt{Status: 410, Attempts: 1}, 0, 0},
		"retry period has elapsed": {Attempt{Status: 500, Attempts: 1}, retryPeriod + time.Second, 0},
	} {
		delay := tc.attempt.GetRetryDelay(time.Now().Add(-tc.age))
		assert.True(t, tc.expected <= delay && delay <= tc.expected*6/5, "%s: %v", name, delay)
	}
	attempt := Attempt{Status: 500, Attempts: 100}
	assert.NotEqual(t, attempt.GetRetryDelay(time.Now()), attempt.GetRetryDelay(time.Now()), "delays must have jitter")
}
