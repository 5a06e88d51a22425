package secrets

import (
	"context"
	"fmt"
	"strconv"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/vault"
)

// ErrNotOwner rejects an attempt to modify, attach or redirect a secret that another member created.
var ErrNotOwner = apierror.New(apierror.KindForbidden, "secret_owner_required",
	"Only a secret's creator or an admin can change it, attach it, or change where it is sent")

// Version selects one of a secret's versions. In JSON it is a number, or "latest".
type Version int32

// Latest selects the most recent version, including after a rotation.
const Latest Version = 0

// MarshalJSON implements json.Marshaler.
func (v Version) MarshalJSON() ([]byte, error) {
	if v == Latest {
		return []byte(`"latest"`), nil
	}
	return strconv.AppendInt(nil, int64(v), 10), nil
}

// UnmarshalJSON implements json.Unmarshaler.
func (v *Version) UnmarshalJSON(text []byte) error {
	number, err := strconv.ParseInt(string(text), 10, 32)
	switch {
	case string(text) == `"latest"`, string(text) == "null":
		*v = Latest
	case err == nil && number > 0:
		*v = Version(number)
	default:
		return apierror.BadRequest(`A secret's version must be "latest" or a whole number from 1`)
	}
	return nil
}

// Ref identifies a version of a secret.
type Ref struct {
	ID      ids.UUID
	Version Version
}

// Sealed is the ciphertext of one version of a secret, which is safe to cache.
type Sealed struct {
	aad        string
	ciphertext []byte
}

// SealUnsaved seals a value that is tested before it is stored.
func SealUnsaved(keys *vault.Keys, value string) Sealed {
	const aad = "unsaved secret"
	return Sealed{aad, keys.Seal(aad, []byte(value))}
}

func (s Sealed) Unseal(keys *vault.Keys) (string, error) {
	plaintext, err := keys.Unseal(s.aad, s.ciphertext)
	return string(plaintext), err
}

func getVersionAAD(id ids.UUID, version int) string {
	return fmt.Sprintf("secret %s version %d", id, version)
}

// AddVersion seals value as the latest version of a secret that the actor may change.
func AddVersion(ctx context.Context, tx pgx.Tx, keys *vault.Keys, actor access.Actor, id ids.UUID, value string) (Secret, error) {
	current, err := findOwnedSecret(ctx, tx, actor, id)
	if err != nil {
		return current, err
	}
	version := current.LatestVersion + 1
	return db.QueryOne[Secret](ctx, tx, "Secret", `
		WITH added AS (INSERT INTO secret_versions (id, company_id, secret_id, version, sealed) VALUES ($4, $1, $2, $3, $5))
		UPDATE secrets SET latest_version = $3, updated_at = now() WHERE company_id = $1 AND id = $2 RETURNING `+secretColumns,
		actor.CompanyID, id, version, ids.New(), keys.Seal(getVersionAAD(id, version), []byte(value)))
}

// RequireOwnership returns an error unless every version in refs exists, and actor is its secret's creator or an admin.
func RequireOwnership(ctx context.Context, q db.Querier, actor access.Actor, refs []Ref) error {
	for _, ref := range refs {
		secret, err := findOwnedSecret(ctx, q, actor, ref.ID)
		switch {
		case apierror.IsNotFound(err):
			return apierror.Unprocessable("Secret %s does not exist in this company", ref.ID)
		case err != nil:
			return err
		case int(ref.Version) > secret.LatestVersion:
			return apierror.Unprocessable("Secret %s has no version %d", ref.ID, ref.Version)
		}
	}
	return nil
}

// LoadSealed returns the sealed versions for refs, omitting those that do not exist.
func LoadSealed(ctx context.Context, q db.Querier, companyID ids.UUID, refs []Ref) (map[Ref]Sealed, error) {
	secretIDs, versions := make([]ids.UUID, len(refs)), make([]int32, len(refs))
	for i, ref := range refs {
		secretIDs[i], versions[i] = ref.ID, int32(ref.Version)
	}
	rows, err := db.QueryAll[struct {
		Ref
		ResolvedVersion int
		Sealed          []byte
	}](ctx, q, `
		SELECT ref.id, ref.version, v.version AS resolved_version, v.sealed
		FROM unnest($2::uuid[], $3::integer[]) AS ref (id, version)
		JOIN secrets s ON s.company_id = $1 AND s.id = ref.id
		JOIN secret_versions v ON v.secret_id = s.id AND v.version = coalesce(nullif(ref.version, 0), s.latest_version)`,
		companyID, secretIDs, versions)
	sealed := make(map[Ref]Sealed, len(rows))
	for _, row := range rows {
		sealed[row.Ref] = Sealed{getVersionAAD(row.ID, row.ResolvedVersion), row.Sealed}
	}
	return sealed, err
}
