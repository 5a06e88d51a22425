package apps

import (
	"context"
	"crypto/rand"
	"net/http"
	"slices"
	"strings"

	lru "github.com/hashicorp/golang-lru/v2"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/profiles"
	"toolgate/internal/management/fixture"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/vault"
)

// Example is a preconfigured app on a built-in upstream.
type Example struct {
	ID           string   `json:"id"`
	Title        string   `json:"title"`
	Description  string   `json:"description"`
	Installed    bool     `json:"installed"`
	ConnectionID ids.UUID `json:"connectionId"`

	galleryKey, path    string
	readTool, writeTool string
	readArguments       string // $LINK is replaced with the connection's URL
	link                string
}

var examples = []Example{
	{
		ID: "notes", Title: "Example notes", Description: "An MCP server that stores notes. Reads are allowed, and writes require approval.",
		galleryKey: "mcp", path: "/mcp", readTool: "list_notes", readArguments: `{}`, writeTool: "create_note",
	},
	{
		ID: "wiki", Title: "Example wiki", Description: "An HTTP API with a key that agents never see. It has one page, at page/42.",
		galleryKey: "http", path: "/api", readTool: "read", readArguments: `{"method": "GET", "url": "$LINK/page/42"}`, writeTool: "write",
	},
}

func (e Example) getRootURL() string { return "http://" + ExampleHost + "/" + e.ID + "/" }

type ExampleList struct {
	Examples []Example `json:"examples"`
}

// ListExamples returns the examples. An example is installed if an unarchived connection points to its upstream.
func (s *Service) ListExamples(ctx context.Context, actor access.Actor, _ jsonapi.None) (list ExampleList, err error) {
	if err := RequireEnabled(ctx, s.Pool); err != nil {
		return list, err
	}
	for _, example := range examples {
		found, err := db.QueryOne[struct {
			ID   ids.UUID
			Link string
		}](ctx, s.Pool, "Connection", `
			SELECT id, link FROM connections, coalesce(config->>'url', config->'allow'->>0) AS link
			WHERE company_id = $1 AND status <> 'archived' AND starts_with(link, $2) ORDER BY id LIMIT 1`, actor.CompanyID, example.getRootURL())
		if err != nil && !apierror.IsNotFound(err) {
			return list, err
		}
		example.Installed, example.ConnectionID, example.link = err == nil, found.ID, found.Link
		list.Examples = append(list.Examples, example)
	}
	return list, nil
}

// ExampleRef is the path parameter that identifies an example.
type ExampleRef struct {
	ExampleID string `json:"-" path:"exampleId"`
}

func (s *Service) findExample(ctx context.Context, actor access.Actor, ref ExampleRef) (Example, error) {
	list, err := s.ListExamples(ctx, actor, jsonapi.None{})
	if err != nil {
		return Example{}, err
	}
	index := slices.IndexFunc(list.Examples, func(e Example) bool { return e.ID == ref.ExampleID })
	if index < 0 {
		return Example{}, apierror.NotFound("Example")
	}
	return list.Examples[index], nil
}

type InstalledExample struct {
	Example Example `json:"example"`
	Created bool    `json:"created"`
	catalog.SetupResult
}

// StatusCode implements route.StatusCoder.
func (i InstalledExample) StatusCode() int {
	if i.Created {
		return http.StatusCreated
	}
	return http.StatusOK
}

// InstallExample connects an example, grants all agents access, and creates an agent if the company has no active one.
// It does not modify an example that is already finished.
func (s *Service) InstallExample(ctx context.Context, actor access.Actor, in ExampleRef) (out InstalledExample, err error) {
	example, err := s.findExample(ctx, actor, in)
	if err != nil {
		return out, err
	}
	if out.Created = !example.Installed; out.Created {
		installationID := strings.ToLower(rand.Text())
		request := ConnectRequest{GalleryKey: example.galleryKey, Name: example.Title, Link: example.getRootURL() + installationID + example.path}
		if example.ID == "wiki" {
			request.CredentialValues = map[string]string{"headers.X-API-Key": deriveWikiKey(s.Catalog.Config.Keys, installationID)}
		}
		connected, err := s.Connect(ctx, actor, request)
		if err != nil {
			return out, err
		}
		example.Installed, example.ConnectionID = true, connected.ConnectionID
	}
	connection, err := catalog.FindConnection(ctx, s.Pool, actor.CompanyID, example.ConnectionID)
	if err == nil && connection.Status == "draft" {
		if _, err = profiles.FindAppProfile(ctx, s.Pool, actor.CompanyID, connection.ID); apierror.IsNotFound(err) {
			_, err = s.Finish(ctx, actor, FinishRequest{ConnectionID: connection.ID})
		}
	}
	if err != nil {
		return out, err
	}
	if _, err = s.findFirstAgent(ctx, actor); apierror.IsNotFound(err) {
		var agent identity.AgentFields
		agent.SetDefaults()
		agent.Name = "Example agent"
		_, err = s.Agents.CreateAgent(ctx, actor, agent)
	}
	if err != nil {
		return out, err
	}
	out.Example = example
	out.SetupResult, err = s.Catalog.Connections.GetSetupResult(ctx, actor, connection.ID)
	return out, err
}

func (s *Service) findFirstAgent(ctx context.Context, actor access.Actor) (identity.Agent, error) {
	return db.QueryOne[identity.Agent](ctx, s.Pool, "Agent", `
		SELECT `+identity.AgentColumns+` FROM agents WHERE company_id = $1 AND status NOT IN ('paused', 'terminated', 'pending_approval') ORDER BY id LIMIT 1`, actor.CompanyID)
}

// ExampleHost is the host name of the example upstreams. Every process serves it in memory, so an example
// needs no network, port or private-address exception, and still works after a restart.
const ExampleHost = "examples.toolgate.invalid"

// maxCachedUpstreams is the size of the LRU cache of example upstreams. An evicted upstream loses its state.
const maxCachedUpstreams = 64

func deriveWikiKey(keys *vault.Keys, installationID string) string {
	return keys.HashStrings("example wiki", installationID)
}

// NewExampleHandler returns a handler for /{example}/{install}/..., with a separate upstream for each installation.
func NewExampleHandler(keys *vault.Keys) http.Handler {
	upstreams, _ := lru.New[string, http.Handler](maxCachedUpstreams) // fails only for a size below 1
	mux := http.NewServeMux()
	for id, newUpstream := range map[string]func(installationID string) http.Handler{
		"notes": func(string) http.Handler { return fixture.NewNotes() },
		"wiki":  func(installationID string) http.Handler { return fixture.NewWiki(deriveWikiKey(keys, installationID)) },
	} {
		mux.HandleFunc("/"+id+"/{install}/", func(w http.ResponseWriter, r *http.Request) {
			prefix := "/" + id + "/" + r.PathValue("install")
			upstream, ok := upstreams.Get(prefix)
			if !ok {
				upstream = newUpstream(r.PathValue("install"))
				if existing, alreadyAdded, _ := upstreams.PeekOrAdd(prefix, upstream); alreadyAdded {
					upstream = existing
				}
			}
			http.StripPrefix(prefix, upstream).ServeHTTP(w, r)
		})
	}
	return mux
}
