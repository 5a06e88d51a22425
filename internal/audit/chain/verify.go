package chain

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

var checkpointPattern = regexp.MustCompile(`^(\d{1,18}):([0-9a-f]{64})$`)

// Checkpoint is a position in a chain and its hash. A copy stored externally authenticates every event up to that position.
type Checkpoint struct {
	position int64
	hash     string
}

// String returns "position:hash".
func (c Checkpoint) String() string { return fmt.Sprintf("%d:%s", c.position, c.hash) }

func parseCheckpoint(text string) (*Checkpoint, error) {
	if text == "" {
		return nil, nil
	}
	match := checkpointPattern.FindStringSubmatch(text)
	if match == nil {
		return nil, apierror.InvalidField("head", "must be position:hash, as 'toolgate audit head' prints it")
	}
	position, err := strconv.ParseInt(match[1], 10, 64)
	return &Checkpoint{position, match[2]}, err
}

// Violation describes the first integrity error in a chain.
type Violation struct {
	Kind     string   `json:"kind"` // changed, missing, inserted, rewritten or head_expired
	Position int64    `json:"position,omitzero"`
	EventID  ids.UUID `json:"eventId"`
	Message  string   `json:"message"`
}

// advance moves the checkpoint to l, or returns a Violation if l is not its valid successor.
func (c *Checkpoint) advance(l link) *Violation {
	switch {
	case l.Position != c.position+1:
		return c.newMissingLinkViolation()
	case l.Event == "":
		return &Violation{"missing", l.Position, l.EventID, fmt.Sprintf("event %s is missing", l)}
	case l.Hash != hashLink(c.hash, l.Event):
		return &Violation{"changed", l.Position, l.EventID, fmt.Sprintf("event %s was changed", l)}
	}
	c.position, c.hash = l.Position, l.Hash
	return nil
}

func (c Checkpoint) newMissingLinkViolation() *Violation {
	return &Violation{Kind: "missing", Position: c.position + 1, Message: fmt.Sprintf("the event at position %d and its link are missing", c.position+1)}
}

func (l link) String() string {
	return fmt.Sprintf("%s (position %d, written %s)", l.EventID, l.Position, audit.GetSeqTime(l.Seq).Format(time.RFC3339))
}

// Head is the checkpoint of a chain's newest link.
type Head struct {
	Head string `json:"head"`
}

// GetHead seals the company's new events, and returns the checkpoint to store externally.
func (s *Service) GetHead(ctx context.Context, actor access.Actor, _ jsonapi.None) (Head, error) {
	if _, err := s.sealCompany(ctx, actor.CompanyID); err != nil {
		return Head{}, err
	}
	state, err := db.QueryOne[chainState](ctx, s.Pool, "Chain", selectChainStateSQL, actor.CompanyID)
	return Head{Checkpoint{state.HeadPosition, state.HeadHash}.String()}, err
}

// VerifyRequest optionally carries a head that GetHead returned earlier.
type VerifyRequest struct {
	Head string `json:"-" query:"head"`
}

type Report struct {
	Intact     bool       `json:"intact"`
	EventCount int64      `json:"events"` // the number of valid links
	Head       string     `json:"head,omitzero"`
	Violation  *Violation `json:"problem,omitzero"`
}

// Verify seals the company's new events, and then recomputes the hash of every link.
func (s *Service) Verify(ctx context.Context, actor access.Actor, in VerifyRequest) (report Report, err error) {
	savedHead, err := parseCheckpoint(in.Head)
	if err != nil {
		return report, err
	}
	s.verifyMutex.Lock()
	defer s.verifyMutex.Unlock()
	if _, err := s.sealCompany(ctx, actor.CompanyID); err != nil && !errors.Is(err, errInvalidSignature) {
		return report, err
	}
	err = db.RunInReadTx(ctx, s.Pool, func(tx pgx.Tx) error {
		state, err := db.QueryOne[chainState](ctx, tx, "Chain", selectChainStateSQL, actor.CompanyID)
		if apierror.IsNotFound(err) {
			report.Violation = newRewrittenViolation("the chain's signed start and head record was removed")
			return nil
		} else if err != nil {
			return err
		}
		checkpoint := Checkpoint{state.StartPosition, state.StartHash}
		report.Violation, err = s.findFirstViolation(ctx, tx, state, &checkpoint, savedHead)
		report.EventCount = checkpoint.position - state.StartPosition
		if report.Intact = report.Violation == nil; report.Intact {
			report.Head = checkpoint.String()
		}
		return err
	})
	return report, err
}

func newRewrittenViolation(format string, args ...any) *Violation {
	return &Violation{Kind: "rewritten", Message: fmt.Sprintf(format, args...)}
}

func (s *Service) findFirstViolation(ctx context.Context, tx pgx.Tx, state chainState, checkpoint, savedHead *Checkpoint) (*Violation, error) {
	matchedSavedHead := savedHead == nil || *savedHead == *checkpoint
	for checkpoint.position < state.HeadPosition {
		batch, err := listLinks(ctx, tx, state, checkpoint.position)
		if err != nil || len(batch) == 0 {
			return checkpoint.newMissingLinkViolation(), err
		}
		for _, l := range batch {
			if violation := checkpoint.advance(l); violation != nil {
				return violation, nil
			}
			matchedSavedHead = matchedSavedHead || *savedHead == *checkpoint
		}
	}
	switch {
	case checkpoint.hash != state.HeadHash || state.Signature != s.signState(state):
		return newRewrittenViolation("the chain was truncated or rehashed without the master key"), nil
	case !matchedSavedHead && savedHead.position < state.StartPosition:
		return &Violation{Kind: "head_expired", Position: savedHead.position,
			Message: fmt.Sprintf("the given head cannot be checked, since the chain now starts after position %d: specify a newer head", state.StartPosition)}, nil
	case !matchedSavedHead && savedHead.position > checkpoint.position:
		return &Violation{Kind: "missing", Position: checkpoint.position + 1,
			Message: fmt.Sprintf("the chain ends at position %d, before the given head", checkpoint.position)}, nil
	case !matchedSavedHead:
		return newRewrittenViolation("the chain does not contain the given head: an event at or before position %d differs", savedHead.position), nil
	}
	return findInsertedEvent(ctx, tx, state)
}

// findInsertedEvent reports the first unlinked event whose seq is less than SettledSeq, below which all events were already sealed.
func findInsertedEvent(ctx context.Context, tx pgx.Tx, state chainState) (*Violation, error) {
	inserted, err := db.QueryAll[link](ctx, tx, `
		SELECT seq, id AS event_id FROM audit_events a WHERE company_id = $1 AND seq < $2 AND NOT EXISTS (
			SELECT FROM audit_links WHERE company_id = a.company_id AND seq = a.seq AND position + 0 > $3 AND position + 0 <= $4 OFFSET 0)
		ORDER BY seq LIMIT 1`, replanQueryMode, state.CompanyID, state.SettledSeq, state.StartPosition, state.HeadPosition)
	if len(inserted) == 0 {
		return nil, err
	}
	return &Violation{Kind: "inserted", EventID: inserted[0].EventID,
		Message: fmt.Sprintf("event %s, dated %s, was added later", inserted[0].EventID, audit.GetSeqTime(inserted[0].Seq).Format(time.RFC3339))}, nil
}
