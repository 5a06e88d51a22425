package manifest

import (
	"context"

	"toolgate/internal/execution/notify"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

const (
	channelsKey = "notificationChannels"
	channelKind = "notification channel"
)

type channelSpec struct {
	Kind string `json:"kind" validate:"oneof=webhook slack slack_app"`
	notify.ChannelFields
}

// SetDefaults implements jsonapi.Defaulter.
func (c *channelSpec) SetDefaults() {
	c.ChannelFields = jsonapi.NewWithDefaults[notify.NewChannel]().ChannelFields
}

// channelSection manages notification channels. Their URLs and tokens are credentials, so a file refers to them as secrets.
type channelSection struct{ baseSection[channelSpec] }

func (*channelSection) getLayout() layout {
	return layout{listKey: channelsKey, kind: channelKind, nameKey: "name", isPrunable: true}
}

// list protects every channel from a file that lacks channelsKey. A channel whose URL is not in a secret is never exported or pruned.
func (s *channelSection) list(ctx context.Context) (objects []storedObject[channelSpec], err error) {
	channels, err := s.services.Notifier.ListChannels(ctx, s.actor, jsonapi.None{})
	for _, c := range channels {
		hasInlineURL := c.Kind != notify.SlackAppKind && c.URLSecretID == ""
		if hasInlineURL && s.isExport {
			s.addWarning(0, "the file omits the %s, because its URL is not in a secret; to manage it, list it with urlSecret", objectKey{channelKind, c.Name})
		}
		objects = append(objects, storedObject[channelSpec]{
			id: c.ID, name: c.Name, value: channelSpec{c.Kind, c.ChannelFields},
			isImplicit: hasInlineURL && s.isExport, isProtected: hasInlineURL || s.root.get(channelsKey) == nil,
		})
	}
	return objects, err
}

func (s *channelSection) create(ctx context.Context, desired channelSpec) (ids.UUID, error) {
	if desired.Kind != notify.SlackAppKind && desired.URLSecretID == "" {
		return "", apierror.InvalidField("urlSecretId", "is required")
	}
	channel, err := s.services.Notifier.CreateChannel(ctx, s.actor, notify.NewChannel{ChannelFields: desired.ChannelFields, Kind: desired.Kind})
	if key := (objectKey{channelKind, desired.Name}); err == nil && channel.Secret != "" {
		s.addWarning(s.lines[key], "a file returns no signing secret; get one for the %s with 'toolgate notifications rotate-secret'", key)
	}
	return channel.ID, err
}

func (s *channelSection) update(ctx context.Context, current storedObject[channelSpec], desired channelSpec) error {
	if desired.Kind != current.value.Kind {
		return apierror.InvalidField("kind", "cannot be changed; give the new channel another name")
	}
	patch := buildPatch(current.id, notify.ChannelChange{ChannelFields: current.value.ChannelFields}, notify.ChannelChange{ChannelFields: desired.ChannelFields})
	_, err := s.services.Notifier.UpdateChannel(ctx, s.actor, patch)
	return err
}

func (s *channelSection) remove(ctx context.Context, current storedObject[channelSpec]) error {
	_, err := s.services.Notifier.DeleteChannel(ctx, s.actor, jsonapi.ByID{ID: current.id})
	return err
}
