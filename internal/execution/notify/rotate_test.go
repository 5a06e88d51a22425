package notify

import (
	"net/http"
	"testing"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/jsonapi"
)

func TestPreviousSecretSignsUntilOverlapEnds(t *testing.T) {
	f := newFixture(t)
	rotated, err := f.RotateSecret(t.Context(), f.owner, jsonapi.ByID{ID: f.channel.ID})
	require.NoError(t, err)
	sendAndVerify := func() (isValid []bool) {
		f.enqueueEvent(newApprovalEvent("/"))
		f.sendOrAbandonNext()
		for _, secret := range []string{f.channel.Secret, rotated.Secret} {
			verifier, err := standardwebhooks.NewWebhook(secret)
			require.NoError(t, err)
			isValid = append(isValid, verifier.Verify(f.bodies[len(f.bodies)-1], f.lastHeader) == nil)
		}
		return isValid
	}
	assert.Equal(t, []bool{true, true}, sendAndVerify())
	f.execSQL(`UPDATE notification_channels SET previous_secret_expires_at = now()`)
	assert.Equal(t, []bool{false, true}, sendAndVerify())
}

func TestRejectionDuringDeploymentIsRetriedUpToLimit(t *testing.T) {
	f := newFixture(t)
	f.enqueueEvent(newApprovalEvent("/"))
	for attempt := range maxRejectedAttempts {
		assert.Equal(t, []string{"pending"}, f.listStatuses())
		f.responseStatus = []int{http.StatusUnauthorized, http.StatusForbidden, http.StatusNotFound}[attempt%3]
		f.execSQL(`UPDATE notifications SET due_at = now()`)
		f.sendOrAbandonNext()
	}
	assert.Equal(t, []string{"failed"}, f.listStatuses())
}
