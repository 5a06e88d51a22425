// Package ids generates and parses the identifiers of Toolgate's objects.
package ids

import (
	"crypto/rand"
	"encoding/json/jsontext"
	"errors"
	"strings"
	"time"
	"uuid"

	"github.com/jackc/pgx/v5/pgtype"
	"github.com/oklog/ulid/v2"
)

// UUID is a UUID in its lower-case text form. The empty value means "none", and is null in JSON and SQL.
type UUID string

var errNotUUID = errors.New("must be a UUID")

// New returns a version 7 UUID, so that sorting by ID sorts by creation.
func New() UUID { return UUID(uuid.NewV7().String()) }

// Parse accepts a hyphenated UUID in either letter case.
func Parse(text string) (UUID, error) {
	if _, err := uuid.Parse(text); err != nil || len(text) != 36 {
		return "", errNotUUID
	}
	return UUID(strings.ToLower(text)), nil
}

// UnmarshalText reads a UUID from JSON, a path or a query.
func (u *UUID) UnmarshalText(text []byte) (err error) {
	*u, err = Parse(string(text))
	return err
}

// MarshalJSONTo writes the empty UUID as null.
func (u UUID) MarshalJSONTo(enc *jsontext.Encoder) error {
	if u == "" {
		return enc.WriteToken(jsontext.Null)
	}
	return enc.WriteToken(jsontext.String(string(u)))
}

// UUIDValue implements pgtype.UUIDValuer.
func (u UUID) UUIDValue() (pgtype.UUID, error) {
	if u == "" {
		return pgtype.UUID{}, nil
	}
	parsed, err := uuid.Parse(string(u))
	return pgtype.UUID{Bytes: parsed, Valid: true}, err
}

// ScanUUID implements pgtype.UUIDScanner.
func (u *UUID) ScanUUID(v pgtype.UUID) error {
	*u = UUID(v.String())
	return nil
}

// NewInvocation returns an unguessable invocation ID that sorts by creation.
func NewInvocation() string { return "inv_" + newULID() }

// NewDelivery returns an unguessable delivery ID that sorts by creation.
func NewDelivery() string { return "dlv_" + newULID() }

// GetLowerBounds returns the lowest invocation and delivery IDs that can be generated at time t.
func GetLowerBounds(t time.Time) (invocation, delivery string) {
	lowest := ulid.MustNew(uint64(max(t.UnixMilli(), 0)), nil).String()
	return "inv_" + lowest, "dlv_" + lowest
}

func newULID() string { return ulid.MustNew(ulid.Now(), rand.Reader).String() }
