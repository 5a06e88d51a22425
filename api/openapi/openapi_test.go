package openapi_test

import (
	"bytes"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/jackc/pgx/v5"
	"github.com/santhosh-tekuri/jsonschema/v6"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/api/openapi"
	"toolgate/api/rest"
	"toolgate/api/route"
	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

// testDocument is a parsed OpenAPI document with a JSON Schema compiler.
type testDocument struct {
	t        *testing.T
	root     any
	compiler *jsonschema.Compiler
}

func newTestDocument(t *testing.T, routes ...route.Route) testDocument {
	root, err := jsonschema.UnmarshalJSON(bytes.NewReader(openapi.BuildDocument(routes, "1.2.3")))
	require.NoError(t, err)
	compiler := jsonschema.NewCompiler()
	compiler.AssertFormat()
	require.NoError(t, compiler.AddResource("urn:api", root))
	return testDocument{t, root, compiler}
}

func (d testDocument) getNode(path ...string) any {
	node := d.root
	for _, name := range path {
		require.Contains(d.t, node, name)
		node = node.(map[string]any)[name]
	}
	return node
}

func (d testDocument) getJSON(path ...string) string {
	return string(jsonapi.MustMarshal(d.getNode(path...)))
}

func (d testDocument) compileSchema(path ...string) *jsonschema.Schema {
	var pointer jsontext.Pointer
	for _, name := range path {
		pointer = pointer.AppendToken(name)
	}
	compiled, err := d.compiler.Compile("urn:api#" + (&url.URL{Fragment: string(pointer)}).EscapedFragment())
	require.NoError(d.t, err)
	return compiled
}

// validateBody validates a body against an operation's request body, or one of its responses.
func (d testDocument) validateBody(method, path, body string, part ...string) error {
	value, err := jsonschema.UnmarshalJSON(strings.NewReader(body))
	require.NoError(d.t, err)
	schemaPath := append([]string{"paths", path, strings.ToLower(method)}, part...)
	return d.compileSchema(append(schemaPath, "content", "application/json", "schema")...).Validate(value)
}

func (d testDocument) compileAll(node any, path ...string) (compiled int) {
	switch node := node.(type) {
	case map[string]any:
		for name, child := range node {
			if name == "schema" || len(path) == 2 && path[1] == "schemas" {
				d.compileSchema(append(path, name)...)
				compiled++
			} else {
				compiled += d.compileAll(child, append(path, name)...)
			}
		}
	case []any:
		for i, child := range node {
			compiled += d.compileAll(child, append(path, strconv.Itoa(i))...)
		}
	}
	return compiled
}

func TestEveryRouteIsDescribedAndEverySchemaCompiles(t *testing.T) {
	routes := rest.ListRoutes(rest.Services{})
	doc := newTestDocument(t, routes...)
	assert.Greater(t, doc.compileAll(doc.root), 2*len(routes))
	seen := map[any]bool{}
	for _, r := range routes {
		operation := doc.getNode("paths", r.Path, strings.ToLower(r.Method)).(map[string]any)
		assert.False(t, seen[operation["operationId"]], "%s is used twice", operation["operationId"])
		seen[operation["operationId"]] = true
		assert.Equal(t, r.Rule.Name, operation["x-permission"])
		assert.Contains(t, doc.getJSON("tags"), `"`+operation["tags"].([]any)[0].(string)+`"`)
	}
}

func TestDocumentMatchesServerValidationAndResponses(t *testing.T) {
	pool := testdb.NewPool(t)
	companies := &identity.Companies{Pool: pool, SeedCompany: func(context.Context, pgx.Tx, ids.UUID) error { return nil }}
	authenticator, members, agents := &identity.Authenticator{Pool: pool}, &identity.Members{Pool: pool}, &identity.Agents{Pool: pool}
	var key string
	_, err := companies.Bootstrap(t.Context(), func(k string) error { key = k; return nil })
	require.NoError(t, err)
	owner := testdb.CreateCompany(t, pool)
	pathReplacer := strings.NewReplacer("{companyId}", string(owner.CompanyID), "{agentId}", string(testdb.CreateAgent(t, pool, owner.CompanyID).AgentID))

	routes := rest.ListRoutes(rest.Services{Authenticator: authenticator, Companies: companies, Members: members, Agents: agents})
	doc := newTestDocument(t, routes...)
	gin.SetMode(gin.ReleaseMode)
	engine := gin.New()
	(&route.Guard{Authenticator: authenticator, Database: limits.NewCircuitBreaker("PostgreSQL", pool.Ping, slog.Default()), Limits: limits.NewDefault(), Log: slog.Default()}).Mount(engine, routes)

	const company, agent = "/api/companies/{companyId}", "/api/agents/{agentId}"
	for _, c := range []struct {
		method, path, body string
		status             int
	}{
		{"POST", company + "/agents", `{"name":"Writer","adapterType":null}`, 201},
		{"POST", company + "/agents", `{}`, 400},
		{"POST", company + "/agents", `{"name":" "}`, 400},
		{"POST", company + "/agents", `{"name":"Writer","status":"asleep"}`, 400},
		{"POST", company + "/agents", `{"name":"Writer","colour":"red"}`, 400},
		{"POST", company + "/members", `{"name":"Approver","email":"approver@example.com"}`, 201},
		{"PATCH", agent, `{"status":"idle"}`, 200},
		{"PATCH", agent, `{"name":"` + strings.Repeat("n", 161) + `"}`, 400},
		{"POST", agent + "/keys", `{}`, 201},
		{"POST", agent + "/runs", `{"issueId":null}`, 201},
		{"POST", agent + "/runs", `{"issueId":"seven"}`, 400},
		{"GET", "/api/me", "", 200},
		{"GET", company + "/agents", "", 200},
		{"GET", company + "/members", "", 200},
		{"GET", company + "/heartbeat-runs", "", 200},
	} {
		request := httptest.NewRequest(c.method, pathReplacer.Replace(c.path), strings.NewReader(c.body))
		request.Header.Set("Authorization", "Bearer "+key)
		recorder := httptest.NewRecorder()
		engine.ServeHTTP(recorder, request)
		require.Equal(t, c.status, recorder.Code, "%v: %s", c, recorder.Body)
		response := strconv.Itoa(c.status)
		if c.status == http.StatusBadRequest {
			response = "default"
		}
		assert.NoError(t, doc.validateBody(c.method, c.path, recorder.Body.String(), "responses", response), c)
		assert.Error(t, doc.validateBody(c.method, c.path, `{"unrelated":1}`, "responses", response), c)
		if c.body != "" {
			assert.Equal(t, response != "default", doc.validateBody(c.method, c.path, c.body, "requestBody") == nil, c)
		}
	}
}

// Agent has the name of a type in package identity.
type Agent struct {
	Parent   *Agent         `json:"parent"`
	Children []Agent        `json:"children,omitzero"`
	Other    identity.Agent `json:"other,omitzero"`
	Raw      jsontext.Value `json:"raw"`
	Address  netip.Addr     `json:"address"`
	Seen     *time.Time     `json:"seen"`
	Counts   map[string]int `json:"counts"`
	Hidden   string         `json:"-"`
	Page     jsonapi.Page   `json:",embed"`
}

type order struct {
	jsonapi.Paging
	Mode    string         `json:"mode" validate:"oneof=fast slow"`
	Level   *string        `json:"level" validate:"omitnil,oneof=low high"`
	Amount  int            `json:"amount" validate:"gt=0,max=9"`
	Labels  []string       `json:"labels" validate:"max=2,unique,dive,key"`
	Extra   jsontext.Value `json:"extra" validate:"object"`
	Retries struct {
		Count int `json:"count" validate:"min=1"`
	} `json:"retries"`
	Next *link `json:"next"`
}

type link struct {
	ID   ids.UUID `json:"id" validate:"required"`
	Next *link    `json:"next"`
}

func (o *order) SetDefaults() { o.Mode, o.Retries.Count = "slow", 3 }

func handleNothing[In, Out any](context.Context, access.Actor, In) (out Out, err error) {
	return out, nil
}

func TestRequestSchemaMatchesDecoder(t *testing.T) {
	doc := newTestDocument(t, route.Post("/orders", access.User, "", handleNothing[order, jsonapi.None]))
	for body, valid := range map[string]bool{
		`{"amount":1}`: true,
		`{"amount":9,"level":null,"labels":["a","b.c"],"extra":{"any":[1]},"retries":{}}`: true,
		`{"amount":1,"next":{"id":"` + string(ids.New()) + `","next":null}}`:              true,
		`{}`:                                  false,
		`{"amount":0}`:                        false,
		`{"amount":10}`:                       false,
		`{"amount":1,"mode":"idle"}`:          false,
		`{"amount":1,"level":"none"}`:         false,
		`{"amount":1,"labels":["a","a"]}`:     false,
		`{"amount":1,"labels":["a b"]}`:       false,
		`{"amount":1,"labels":["a","b","c"]}`: false,
		`{"amount":1,"extra":[]}`:             false,
		`{"amount":1,"retries":{"count":0}}`:  false,
		`{"amount":1,"next":{"id":null}}`:     false,
		`{"amount":1,"limit":5}`:              false,
	} {
		var in order
		in.SetDefaults()
		assert.Equal(t, valid, jsonapi.Decode([]byte(body), &in) == nil, "decoder: %s", body)
		assert.Equal(t, valid, doc.validateBody("POST", "/orders", body, "requestBody") == nil, "schema: %s", body)
	}
	assert.Equal(t, "slow", doc.getNode("paths", "/orders", "post", "requestBody", "content", "application/json", "schema", "properties", "mode", "default"))
}

func TestResponseSchemaMatchesEncoder(t *testing.T) {
	doc := newTestDocument(t, route.Get("/agents", access.User, "", handleNothing[jsonapi.None, []Agent]))
	response := jsonapi.MustMarshal([]Agent{{Parent: &Agent{Seen: new(time.Now())}, Children: []Agent{{Raw: jsontext.Value(`[1]`)}}}})
	require.NoError(t, doc.validateBody("GET", "/agents", string(response), "responses", "200"))
	assert.JSONEq(t, `["parent","raw","address","seen","counts","nextCursor"]`, doc.getJSON("components", "schemas", "OpenapiTestAgent", "required"))
	assert.JSONEq(t, `{"type":"string"}`, doc.getJSON("components", "schemas", "OpenapiTestAgent", "properties", "address"))
	assert.JSONEq(t, `{"$ref":"#/components/schemas/IdentityAgent"}`, doc.getJSON("components", "schemas", "OpenapiTestAgent", "properties", "other"))
}

func TestParametersAndSecurity(t *testing.T) {
	raw := func(*route.Request) error { return nil }
	doc := newTestDocument(t,
		route.Get("/api/things/{thingId}", access.Member, "", handleNothing[jsonapi.Paging, jsonapi.None]).WithCompanyInRequest(),
		route.Patch("/api/things/{thingId}", access.Admin, "", handleNothing[jsonapi.Patch[order], jsonapi.None]).WithCompanyInRequest(),
		route.Raw("GET", "/files/{path...}", access.Public, "", raw),
		route.Raw("POST", "/mcp", access.NewSelfAuthenticatedRule("gateway token"), "", raw),
	)
	var parameters []struct {
		Name     string `json:"name"`
		In       string `json:"in"`
		Required bool   `json:"required"`
	}
	require.NoError(t, json.Unmarshal([]byte(doc.getJSON("paths", "/api/things/{thingId}", "get", "parameters")), &parameters))
	assert.JSONEq(t, `[{"name":"thingId","in":"path","required":true},{"name":"limit","in":"query","required":false},
		{"name":"cursor","in":"query","required":false},{"name":"companyId","in":"query","required":true}]`, string(jsonapi.MustMarshal(parameters)))
	assert.NoError(t, doc.validateBody("PATCH", "/api/things/{thingId}", `{"mode":"fast","companyId":"`+string(ids.New())+`"}`, "requestBody"))
	assert.Error(t, doc.validateBody("PATCH", "/api/things/{thingId}", `{"mode":"fast"}`, "requestBody"))
	assert.Equal(t, "getThingsByThingId", doc.getNode("paths", "/api/things/{thingId}", "get", "operationId"))
	assert.JSONEq(t, `[{"key":[]},{"browser":[]}]`, doc.getJSON("paths", "/api/things/{thingId}", "get", "security"))
	assert.JSONEq(t, `[]`, doc.getJSON("paths", "/files/{path}", "get", "security"))
	assert.JSONEq(t, `[{"token":[]}]`, doc.getJSON("paths", "/mcp", "post", "security"))
}

func TestRouteReferenceGroupsByTag(t *testing.T) {
	none := handleNothing[jsonapi.None, jsonapi.None]
	assert.Equal(t, "| Method | Path | Permission | Summary |\n|---|---|---|---|\n"+
		"| GET | `/api/companies/{companyId}/tools/profiles` | member | List |\n"+
		"| DELETE | `/api/tool-profiles/{profileId}` | tools:admin | This \\| that |\n"+
		"| GET | `/api/me` | person | Show |\n",
		string(openapi.BuildRouteReference([]route.Route{
			route.Get("/api/companies/{companyId}/tools/profiles", access.Member, "List", none),
			route.Get("/api/me", access.User, "Show", none),
			route.Delete("/api/tool-profiles/{profileId}", access.Admin, "This | that", none),
		})))
}
