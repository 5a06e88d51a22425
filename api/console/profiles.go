package console

import (
	"crypto/rand"
	"strings"

	"toolgate/internal/configuration/profiles"
	"toolgate/internal/platform/jsonapi"
)

type profileHandler struct{ profiles *profiles.Service }

func (h profileHandler) listEndpoints() []endpoint {
	const itemPath = "/profiles/{profileId}"
	return []endpoint{
		newListPage("/profiles", "profiles", "Profiles", h.profiles.ListProfiles),
		newActionFunc("/profiles", h.profiles.Create, func(rc *requestContext, out profiles.Detail) error {
			return rc.redirect("/profiles/"+string(out.ID), "Profile created. Add its tools, and assign it")
		}, setDefaultProfileKey),
		newPage(itemPath, h.showProfile),
		newPost(itemPath, h.updateProfile),
		newActionFunc(itemPath+"/duplicate", h.profiles.Duplicate, func(rc *requestContext, out profiles.Detail) error {
			return rc.redirect("/profiles/"+string(out.ID), "Profile copied")
		}),
		newRedirectAction(itemPath+"/delete", h.profiles.Delete, "/profiles", "Profile deleted"),
		newAction(itemPath+"/entries", h.profiles.AddEntry, "Entry added"),
		newAction(itemPath+"/entries/{entryId}/delete", h.profiles.DeleteEntry, "Entry removed"),
		newAction(itemPath+"/bind", h.profiles.Bind, "Profile assigned"),
		newAction(itemPath+"/unbind", h.profiles.Unbind, "Assignment removed"),
		newAction(itemPath+"/review", h.profiles.ReviewNewTools, "New tools reviewed"),
	}
}

func setDefaultProfileKey(_ *requestContext, form formFields) error {
	if form["profileKey"] == nil {
		form["profileKey"] = "profile-" + strings.ToLower(rand.Text()[:8])
	}
	return nil
}

func (h profileHandler) updateProfile(rc *requestContext) error {
	_, err := submitPatch(rc, h.profiles.Update, func(_ *requestContext, form formFields) error {
		stored, err := callService(rc, h.profiles.GetProfile, rc.getPathID("profileId"))
		form.restoreNameAndDescription(stored.Name, stored.Description)
		return err
	})
	if err != nil {
		return err
	}
	return rc.redirect("", "Profile saved")
}

type profilePage struct {
	profiles.Detail
	NewTools profiles.NewTools
	Version  string
}

func (h profileHandler) showProfile(rc *requestContext) (err error) {
	var page profilePage
	if page.Detail, err = callService(rc, h.profiles.GetProfile, rc.getPathID("profileId")); err != nil {
		return err
	}
	page.Version = jsonapi.HashContent(page.Fields)
	if page.NewToolsPendingCount > 0 {
		if page.NewTools, err = callService(rc, h.profiles.ListNewTools, rc.getPathID("profileId")); err != nil {
			return err
		}
	}
	return rc.renderPage("profile", page.Name, page)
}
