package console

import (
	"toolgate/internal/execution/notify"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/slack"
)

type notificationHandler struct{ notifier *notify.Service }

func (h notificationHandler) listEndpoints() []endpoint {
	const itemPath = "/notifications/{channelId}"
	return []endpoint{
		newPage("/notifications", newResultRenderer("notifications", "Notifications", h.notifier.ListChannels)),
		newPage(itemPath, h.showChannel),
		newActionFunc("/notifications", h.notifier.CreateChannel, func(rc *requestContext, out notify.Channel) error {
			if out.Secret == "" {
				return rc.redirect("", "Channel added")
			}
			return rc.renderSigningSecret(out)
		}),
		newActionFunc(itemPath+"/rotate-secret", h.notifier.RotateSecret, (*requestContext).renderSigningSecret),
		newAction(itemPath, h.notifier.UpdateChannel, "Channel saved"),
		newActionFunc(itemPath+"/retry", h.notifier.RetryChannel, func(rc *requestContext, out notify.Channel) error {
			if out.PendingCount == 0 {
				return rc.redirect("", "Nothing to send. Obsolete notifications are skipped")
			}
			return rc.redirect("", "Sending "+formatCount(out.PendingCount, "notification")+" again")
		}),
		newAction(itemPath+"/dismiss", h.notifier.DismissFailures, "Failures dismissed"),
		newActionFunc(itemPath+"/test", h.notifier.TestChannel, func(rc *requestContext, out notify.TestResult) error {
			if out.Sent {
				return rc.redirect("", "The test message was sent")
			}
			return rc.redirect("", "Not sent. "+out.LastError)
		}),
		newRedirectAction(itemPath+"/delete", h.notifier.DeleteChannel, "/notifications", "Channel removed"),
	}
}

func (rc *requestContext) renderSigningSecret(channel notify.Channel) error {
	return rc.renderSecret("Signing secret", "Copy it now: it is not shown again. Use it with any Standard Webhooks library to verify signatures.", channel.Secret)
}

// GetSlackManifest returns the manifest from which an admin creates a Slack app.
func (pageData) GetSlackManifest() string { return slack.Manifest }

type channelPage struct {
	notify.Channel
	notify.NotificationList
}

func (h notificationHandler) showChannel(rc *requestContext) error {
	channels, err := callService(rc, h.notifier.ListChannels, jsonapi.None{})
	if err != nil {
		return err
	}
	id := rc.getPathID("channelId")
	index, err := findIndex(channels, "Channel", func(c notify.Channel) bool { return c.ID == id.ID })
	if err != nil {
		return err
	}
	list, err := callService(rc, h.notifier.ListNotifications, notify.NotificationFilter{ByID: id, Paging: rc.getPaging()})
	if err != nil {
		return err
	}
	return rc.renderPage("channel", channels[index].Name, channelPage{channels[index], list})
}
