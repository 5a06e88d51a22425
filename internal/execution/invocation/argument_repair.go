package invocation

import (
	"encoding/json/v2"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/platform/jsonapi"
)

// A repair is sealed, because its paths contain the keys of the arguments.
func getRepairAAD(id string) string { return id + "/repair" }

// queueRepairUpdate stores c.ArgumentRepair, if there is one, in the row that batch inserts.
func (s *Store) queueRepairUpdate(batch *pgx.Batch, c *call) {
	if c.ArgumentRepair != nil {
		batch.Queue(`UPDATE invocations SET sealed_repair = $2 WHERE id = $1`, c.ID, s.keys.Seal(getRepairAAD(c.ID), jsonapi.MustMarshal(c.ArgumentRepair)))
	}
}

// unsealRepair sets inv.ArgumentRepair. A corrupt repair is only logged, because the call and its result do not depend on it.
func (s *Store) unsealRepair(inv *Invocation, sealed []byte) {
	if sealed == nil {
		return
	}
	plaintext, err := s.keys.Unseal(getRepairAAD(inv.ID), sealed)
	if err == nil {
		err = json.Unmarshal(plaintext, &inv.ArgumentRepair)
	}
	if err != nil {
		s.log.Error("stored argument repair is unreadable", "invocation", inv.ID, "error", err)
	}
}
