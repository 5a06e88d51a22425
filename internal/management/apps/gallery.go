package apps

import (
	"cmp"
	"context"
	"embed"
	"encoding/json/jsontext"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"sync"

	"toolgate/internal/access"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
)

// App is a gallery entry, decoded from a file in gallery/.
type App struct {
	Key         string `json:"key" validate:"key"`
	Name        string `json:"name" validate:"name"`
	Description string `json:"description" validate:"required"`
	Generic     bool   `json:"generic"` // the entry describes a protocol, and the user supplies the server's URL
	DocsURL     string `json:"docsUrl,omitzero" validate:"required_without=Generic,omitempty,http_url"`
	Transport   string `json:"transport" validate:"required"`
	// Config is the part of the connection's config that cannot be changed while connecting.
	Config       map[string]jsontext.Value `json:"config"`
	ConfigFields []ConfigField             `json:"configFields" validate:"dive"`
	Methods      []AuthMethod              `json:"methods" validate:"min=1,unique=Key,dive"`
}

// ConfigField describes a key of ConnectRequest.ConfigValues.
type ConfigField struct {
	Key      string `json:"key" validate:"required"`
	Label    string `json:"label" validate:"required"`
	Type     string `json:"type" validate:"oneof=url text list document"`
	Required bool   `json:"required"`
	Help     string `json:"help,omitzero"`
	Link     bool   `json:"link,omitzero"` // ConnectRequest.Link supplies the value
}

// AuthMethod is one way of authenticating to an app.
type AuthMethod struct {
	Key              string            `json:"key" validate:"key"`
	Label            string            `json:"label" validate:"required"`
	AuthKind         string            `json:"authKind" validate:"oneof=none api_key oauth"`
	CredentialFields []CredentialField `json:"credentialFields" validate:"dive"`
	OAuth            jsontext.Value    `json:"oauth,omitzero"` // settings that OAuth discovery does not provide
}

// CredentialField describes a key of ConnectRequest.CredentialValues.
type CredentialField struct {
	Key   string `json:"key" validate:"required"`
	Label string `json:"label" validate:"required"`
	Help  string `json:"help,omitzero"`
}

//go:embed gallery/*.json
var galleryFiles embed.FS

// loadGallery returns the gallery entries: generic entries first, and each group sorted by name.
var loadGallery = sync.OnceValue(func() (gallery []App) {
	names, _ := fs.Glob(galleryFiles, "gallery/*.json") // the pattern is valid
	for _, name := range names {
		var app App
		document, _ := galleryFiles.ReadFile(name) // embedded
		if err := jsonapi.Decode(document, &app); err != nil {
			panic(fmt.Errorf("%s: %w", name, err))
		}
		gallery = append(gallery, app)
	}
	rank := map[bool]int{false: 1}
	slices.SortFunc(gallery, func(a, b App) int {
		return cmp.Or(rank[a.Generic]-rank[b.Generic], strings.Compare(strings.ToLower(a.Name), strings.ToLower(b.Name)))
	})
	return gallery
})

func findApp(key string) (App, error) {
	index := slices.IndexFunc(loadGallery(), func(app App) bool { return app.Key == key })
	if index < 0 {
		return App{}, apierror.NotFound("Gallery app")
	}
	return loadGallery()[index], nil
}

func (a App) findAuthMethod(field, key string) (AuthMethod, error) {
	var keys []string
	for _, m := range a.Methods {
		if m.Key == key {
			return m, nil
		}
		keys = append(keys, m.Key)
	}
	return AuthMethod{}, apierror.InvalidField(field, "must be one of "+strings.Join(keys, ", ")+" for "+a.Name)
}

type Gallery struct {
	Apps []App `json:"apps"`
}

func (s *Service) ListGallery(ctx context.Context, _ access.Actor, _ jsonapi.None) (Gallery, error) {
	return Gallery{loadGallery()}, RequireEnabled(ctx, s.Pool)
}

// PreflightRequest identifies a gallery app and, optionally, one of its authentication methods.
type PreflightRequest struct {
	GalleryKey string `json:"-" path:"galleryKey"`
	MethodKey  string `json:"-" query:"methodKey"`
}

// Preflight is the data for a connect form.
type Preflight struct {
	App               App        `json:"app"`
	Method            AuthMethod `json:"method"`
	SuggestedName     string     `json:"suggestedName"`
	SuggestedDefaults Defaults   `json:"suggestedDefaults"`
}

// GetPreflight returns the fields required to connect an app. in.MethodKey defaults to the app's first method. It sends no upstream request.
func (s *Service) GetPreflight(ctx context.Context, actor access.Actor, in PreflightRequest) (out Preflight, err error) {
	if err := RequireEnabled(ctx, s.Pool); err != nil {
		return out, err
	}
	if out.App, err = findApp(in.GalleryKey); err != nil {
		return out, err
	}
	if out.Method, err = out.App.findAuthMethod("methodKey", cmp.Or(in.MethodKey, out.App.Methods[0].Key)); err != nil {
		return out, err
	}
	out.SuggestedDefaults = defaults
	out.SuggestedName, err = s.findUnusedName(ctx, actor, out.App.Name)
	return out, err
}
