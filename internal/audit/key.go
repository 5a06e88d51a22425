package audit

import (
	"crypto/sha256"
	"encoding/binary"
	"time"

	"toolgate/internal/platform/ids"
)

const tiebreakBits = 10

// GetMinSeq returns the lowest seq of an event written at t.
func GetMinSeq(t time.Time) int64 { return t.UnixMicro() << tiebreakBits }

// GetSeqTime returns the time at which the event with seq was written.
func GetSeqTime(seq int64) time.Time { return time.UnixMicro(seq >> tiebreakBits).UTC() }

// HashIndexKey returns the 64-bit index key of an ID or name within a company.
func HashIndexKey[Text ~string](companyID ids.UUID, value Text) int64 {
	digest := sha256.Sum256([]byte(string(companyID) + string(value)))
	return int64(binary.BigEndian.Uint64(digest[:]))
}

// HashKindKey returns the kind_key of a company's events with this action, stored outcome and reason code.
func HashKindKey(companyID ids.UUID, action string, outcome Outcome, reasonCode string) int64 {
	return HashIndexKey(companyID, action+" "+string(outcome)+" "+reasonCode)
}

func hashNullableKey[Text ~string](companyID ids.UUID, value Text) any {
	if value == "" {
		return nil
	}
	return HashIndexKey(companyID, value)
}
