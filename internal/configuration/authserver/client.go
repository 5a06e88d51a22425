package authserver

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/base64"
	"encoding/json/v2"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"

	"toolgate/internal/platform/jsonapi"
)

// A dynamic registration stores nothing: the client ID encodes the client's name and redirect URIs. So anonymous requests
// cannot fill the database or evict a client, and a client ID never expires. It needs no signature, because anyone may register any metadata.
const (
	registeredClientPrefix = "client_"
	// maxClientIDLength lets an authorization request fit into the cookie that stores it during single sign-on.
	maxClientIDLength   = 1200
	maxRedirectURICount = 10
	maxClientNameLength = 100
)

// ClientMetadata contains the members of RFC 7591's client metadata that the server uses. It ignores all others.
type ClientMetadata struct {
	Name         string   `json:"client_name,omitempty"`
	RedirectURIs []string `json:"redirect_uris"`
}

// Client is a client that has registered, or that has a client ID metadata document.
type Client struct {
	ClientMetadata
	ID string
	// DocumentHost is the host that published the metadata. It is empty after dynamic registration, which verifies nothing.
	DocumentHost string
}

// Registration is the response to a dynamic registration.
type Registration struct {
	ClientMetadata
	ClientID      string   `json:"client_id"`
	IssuedAt      int64    `json:"client_id_issued_at"`
	AuthMethod    string   `json:"token_endpoint_auth_method"`
	GrantTypes    []string `json:"grant_types"`
	ResponseTypes []string `json:"response_types"`
}

// encodedClient is the content of a registered client's ID.
type encodedClient struct {
	Nonce        string   `json:"i"`
	Name         string   `json:"n"`
	RedirectURIs []string `json:"r"`
}

// RegisterClient implements dynamic registration. It replaces the requested grant types and authentication method with the supported ones.
func RegisterClient(body []byte) (Registration, error) {
	var metadata ClientMetadata
	if json.Unmarshal(body, &metadata) != nil {
		return Registration{}, newOAuthError("invalid_client_metadata", "The body must be a JSON object with the list redirect_uris, and optionally the string client_name")
	}
	if count := len(metadata.RedirectURIs); count == 0 || count > maxRedirectURICount {
		return Registration{}, newOAuthError("invalid_redirect_uri", "redirect_uris must have 1 to %d items", maxRedirectURICount)
	}
	if index := slices.IndexFunc(metadata.RedirectURIs, func(uri string) bool { return parseRedirectURI(uri) == nil }); index >= 0 {
		return Registration{}, newOAuthError("invalid_redirect_uri",
			"redirect_uris[%d] must use https, http on loopback or a private-use scheme, and have at most %d ASCII characters and no fragment", index, maxRedirectURILength)
	}
	metadata.Name = normalizeClientName(metadata.Name)
	encoded := jsonapi.MustMarshal(encodedClient{Nonce: rand.Text()[:12], Name: metadata.Name, RedirectURIs: metadata.RedirectURIs})
	clientID := registeredClientPrefix + base64.RawURLEncoding.EncodeToString(encoded)
	if len(clientID) > maxClientIDLength {
		return Registration{}, newOAuthError("invalid_client_metadata", "client_name and redirect_uris are too long: together they may have about 800 bytes")
	}
	return Registration{
		ClientMetadata: metadata, ClientID: clientID, IssuedAt: time.Now().Unix(),
		AuthMethod: publicClientAuthMethod, GrantTypes: grantTypes, ResponseTypes: responseTypes,
	}, nil
}

// normalizeClientName returns name as one line of at most maxClientNameLength characters.
func normalizeClientName(name string) string {
	words := strings.FieldsFunc(name, func(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) })
	return fmt.Sprintf("%.*s", maxClientNameLength, strings.Join(words, " "))
}

var errUnknownClient = newOAuthError("invalid_client", "The client_id is neither from this server's registration endpoint nor the https URL of a metadata document. Remove the server from your client, and add it again")

// findClient returns the client that clientID identifies. Its redirect URIs are not validated: matchesRedirectURI does that.
func (s *Service) findClient(ctx context.Context, clientID string) (client Client, err error) {
	switch encoded, isRegistered := strings.CutPrefix(clientID, registeredClientPrefix); {
	case len(clientID) > maxClientIDLength || !isVisibleASCII(clientID):
		err = errUnknownClient
	case isRegistered:
		client.ClientMetadata, err = decodeClientMetadata(encoded)
	default:
		client, err = s.documents.findClient(ctx, clientID)
	}
	client.ID, client.Name = clientID, cmp.Or(normalizeClientName(client.Name), client.DocumentHost, "Unnamed client")
	return client, err
}

func decodeClientMetadata(encoded string) (ClientMetadata, error) {
	var client encodedClient
	if decoded, err := base64.RawURLEncoding.DecodeString(encoded); err != nil || json.Unmarshal(decoded, &client) != nil {
		return ClientMetadata{}, errUnknownClient
	}
	return ClientMetadata{Name: client.Name, RedirectURIs: client.RedirectURIs}, nil
}

// resolveRedirectURI returns requested if the client has registered it. If requested is empty, it returns the client's only URI.
func (c Client) resolveRedirectURI(requested string) (string, error) {
	if requested == "" && len(c.RedirectURIs) == 1 {
		requested = c.RedirectURIs[0]
	}
	if !slices.ContainsFunc(c.RedirectURIs, func(registered string) bool { return matchesRedirectURI(registered, requested) }) {
		return "", newOAuthError("invalid_request", "The redirect_uri is not one that the client has registered")
	}
	return requested, nil
}
