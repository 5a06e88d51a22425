package slack

import (
	"context"
	"net/url"
	"slices"
)

// User is a Slack account.
type User struct {
	ID                string `json:"id"`
	TeamID            string `json:"team_id"`
	Deleted           bool   `json:"deleted"`
	IsBot             bool   `json:"is_bot"`
	IsAppUser         bool   `json:"is_app_user"`
	IsRestricted      bool   `json:"is_restricted"`       // a guest
	IsUltraRestricted bool   `json:"is_ultra_restricted"` // a single-channel guest
	IsStranger        bool   `json:"is_stranger"`         // from another organization, through Slack Connect
	IsEmailConfirmed  *bool  `json:"is_email_confirmed"`  // nil if Slack omits it
	Profile           struct {
		Email string `json:"email"`
	} `json:"profile"`
	EnterpriseUser struct {
		TeamIDs []string `json:"teams"` // the user's workspaces in an Enterprise Grid organization
	} `json:"enterprise_user"`
}

// IsFullMember reports whether u is an active human member, and not a guest, of the workspace teamID.
func (u User) IsFullMember(teamID string) bool {
	isInWorkspace := teamID != "" && (u.TeamID == teamID || slices.Contains(u.EnterpriseUser.TeamIDs, teamID))
	return isInWorkspace && !u.Deleted && !u.IsBot && !u.IsAppUser && !u.IsRestricted && !u.IsUltraRestricted && !u.IsStranger
}

// GetConfirmedEmail returns the user's email address, or "" if Slack reports it as unconfirmed.
func (u User) GetConfirmedEmail() string {
	if u.IsEmailConfirmed != nil && !*u.IsEmailConfirmed {
		return ""
	}
	return u.Profile.Email
}

type userResponse struct {
	User User `json:"user"`
}

// FetchUser returns the user with the Slack user ID id.
func (c Client) FetchUser(ctx context.Context, id string) (User, error) {
	result, err := callMethod[userResponse](ctx, c, "users.info", url.Values{"user": {id}})
	return result.User, err
}

// FetchUserByEmail fails with the code users_not_found if the workspace has no such user.
func (c Client) FetchUserByEmail(ctx context.Context, email string) (User, error) {
	result, err := callMethod[userResponse](ctx, c, "users.lookupByEmail", url.Values{"email": {email}})
	return result.User, err
}
