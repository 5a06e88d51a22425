// Package treasury is a double-entry ledger of coins, which users pay to agents.
package treasury

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// transfer moves coins between two wallets of a company.
type transfer struct {
	id                               string // unique, so that a transfer is recorded at most once
	companyID, senderID, recipientID ids.UUID
	amount                           int64
}

// Charge moves amount coins from a user to an agent in charge.Tx. It returns false and changes nothing if the user's balance is less than amount.
func Charge(ctx context.Context, charge *connectors.Charge, transferID string, amount int64) (isCharged bool, err error) {
	debited, err := charge.Tx.Exec(ctx, `UPDATE wallets SET balance = balance - $3 WHERE company_id = $1 AND owner_id = $2 AND balance >= $3`,
		charge.CompanyID, charge.PayerID, amount)
	if err != nil || debited.RowsAffected() == 0 {
		return false, err
	}
	_, err = creditRecipient(ctx, charge.Tx, transfer{id: transferID, companyID: charge.CompanyID, senderID: charge.PayerID, recipientID: charge.AgentID, amount: amount}, "agent")
	return err == nil, err
}

const addToWalletSQL = `
	INSERT INTO wallets (company_id, owner_id, owner_type, balance) VALUES ($1, $2, $3, $4)
	ON CONFLICT (company_id, owner_id) DO UPDATE SET balance = wallets.balance + $4 RETURNING balance`

// creditRecipient completes a transfer whose sender has been debited, and returns the recipient's balance.
func creditRecipient(ctx context.Context, tx pgx.Tx, t transfer, ownerType string) (int64, error) {
	balance, err := db.QueryValue[int64](ctx, tx, addToWalletSQL, t.companyID, t.recipientID, ownerType, t.amount)
	if err != nil {
		return 0, err
	}
	_, err = tx.Exec(ctx, `
		INSERT INTO wallet_entries (transfer_id, company_id, owner_id, amount) VALUES ($1, $2, $3, -$5::bigint), ($1, $2, $4, $5)`,
		t.id, t.companyID, t.senderID, t.recipientID, t.amount)
	return balance, err
}

// Service credits and lists wallets.
type Service struct{ Pool *pgxpool.Pool }

// NewCredit is the request to credit coins to a user.
type NewCredit struct {
	UserID ids.UUID `json:"userId" validate:"required"`
	Amount int64    `json:"amount" validate:"min=1,max=1000000000000"`
}

// Credit is a completed credit. Balance is the user's resulting balance.
type Credit struct {
	ID ids.UUID `json:"id"`
	NewCredit
	Balance int64 `json:"balance"`
}

// Credit transfers coins from the company's wallet to a user's wallet.
func (s *Service) Credit(ctx context.Context, actor access.Actor, in NewCredit) (Credit, error) {
	return audit.ChangeState(ctx, s.Pool, actor, "treasury.credited", func(tx pgx.Tx, entry *audit.Entry) (credit Credit, err error) {
		credit = Credit{ID: ids.New(), NewCredit: in}
		*entry = audit.Entry{ID: credit.ID, After: in}
		if err := identity.RequireUsers(ctx, tx, actor.CompanyID, "userId", in.UserID); err != nil {
			return credit, err
		}
		if _, err := tx.Exec(ctx, addToWalletSQL, actor.CompanyID, actor.CompanyID, "company", -in.Amount); err != nil {
			return credit, err
		}
		credit.Balance, err = creditRecipient(ctx, tx, transfer{id: string(credit.ID), companyID: actor.CompanyID, senderID: actor.CompanyID, recipientID: in.UserID, amount: in.Amount}, "user")
		return credit, err
	})
}

// Wallet is the balance of a user or an agent.
type Wallet struct {
	OwnerType string   `json:"ownerType"`
	OwnerID   ids.UUID `json:"ownerId"`
	Balance   int64    `json:"balance"`
}

// WalletList is a page of wallets.
type WalletList struct {
	Wallets []Wallet `json:"wallets"`
	jsonapi.Page
}

// ListWallets returns all wallets to an admin, and only the actor's own wallet otherwise.
func (s *Service) ListWallets(ctx context.Context, actor access.Actor, in jsonapi.Paging) (list WalletList, err error) {
	_, principalID := actor.GetPrincipal()
	rows, err := db.QueryAll[Wallet](ctx, s.Pool, `
		SELECT owner_type, owner_id, balance FROM wallets
		WHERE company_id = $1 AND owner_type <> 'company' AND (owner_id = $2 OR $3) AND owner_id > $4 ORDER BY owner_id LIMIT $5`,
		actor.CompanyID, principalID, actor.HasPermission(access.ToolsAdmin), in.GetCursorArg(), in.GetLimitArg())
	list.Wallets, list.Page = jsonapi.Paginate(in, rows, func(w Wallet) ids.UUID { return w.OwnerID })
	return list, err
}
