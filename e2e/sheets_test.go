package e2e

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/json/v2"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/go-jose/go-jose/v4"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
)

// fakeSheets implements values.get, values.append and values.update of the Google Sheets API v4.
// The service account can open the spreadsheets "budget" and "salaries", which share one sheet.
type fakeSheets struct {
	*fakeUpstream
	serviceAccountKey *rsa.PrivateKey

	mu   sync.Mutex
	rows [][]any
}

var (
	sheetsPathPattern = regexp.MustCompile(`^/v4/spreadsheets/([^/]+)(?:/values/([^/:]+)(:append)?)?$`)
	firstRowPattern   = regexp.MustCompile(`%21A(\d+)`)
)

func newFakeSheets(t *testing.T) *fakeSheets {
	accountKey, err := rsa.GenerateKey(rand.Reader, 2048)
	require.NoError(t, err)
	sheets := &fakeSheets{serviceAccountKey: accountKey, rows: [][]any{{"Item", "Cost"}}}
	sheets.fakeUpstream = newFakeUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		status, body := sheets.handleRequest(r)
		if status != http.StatusOK {
			body = fmt.Sprintf(`{"error": {"code": %d, "message": %q}}`, status, body)
		}
		respondWithJSON(status, body)(w, r)
	})
	return sheets
}

func (sheets *fakeSheets) handleRequest(r *http.Request) (status int, body string) {
	path := sheetsPathPattern.FindStringSubmatch(r.URL.EscapedPath())
	switch {
	case r.URL.Path == "/token" && sheets.isValidAssertion(r.FormValue("assertion")):
		return http.StatusOK, fmt.Sprintf(`{"access_token": %q, "token_type": "Bearer", "expires_in": 3600}`, sheets.key)
	case r.Header.Get("Authorization") != "Bearer "+sheets.key:
		return http.StatusUnauthorized, "Request had invalid authentication credentials."
	case path == nil:
		return http.StatusNotFound, "Requested entity was not found."
	case path[1] != "budget" && path[1] != "salaries":
		return http.StatusForbidden, "The caller does not have permission"
	case path[2] == "":
		return http.StatusOK, fmt.Sprintf(`{"spreadsheetId": %q}`, path[1])
	case !strings.HasPrefix(path[2], "%27Q1%2FQ2%20costs%27"):
		return http.StatusBadRequest, "Unable to parse range"
	}
	sheets.mu.Lock()
	defer sheets.mu.Unlock()
	if r.Method == http.MethodGet {
		values, _ := json.Marshal(sheets.rows)
		return http.StatusOK, fmt.Sprintf(`{"majorDimension": "ROWS", "values": %s}`, values)
	}
	return sheets.writeValues(r, path[2], path[3] != "")
}

func (sheets *fakeSheets) isValidAssertion(assertion string) bool {
	parsed, err := jose.ParseSignedCompact(assertion, []jose.SignatureAlgorithm{jose.RS256})
	if err != nil {
		return false
	}
	claims, err := parsed.Verify(&sheets.serviceAccountKey.PublicKey)
	return err == nil && gjson.GetBytes(claims, "scope").Str == "https://www.googleapis.com/auth/spreadsheets"
}

func (sheets *fakeSheets) writeValues(r *http.Request, cells string, isAppend bool) (status int, body string) {
	input := r.URL.Query().Get("valueInputOption")
	if input != "RAW" && input != "USER_ENTERED" || isAppend != (r.Method == http.MethodPost) {
		return http.StatusBadRequest, "'valueInputOption' is required but not specified"
	}
	requestBody, _ := io.ReadAll(r.Body)
	rows, rowIndex := gjson.GetBytes(requestBody, "values").Array(), len(sheets.rows)
	if !isAppend {
		rowNumber, _ := strconv.Atoi(firstRowPattern.FindStringSubmatch(cells)[1])
		rowIndex = rowNumber - 1
	}
	for i, row := range rows {
		if rowIndex+i == len(sheets.rows) {
			sheets.rows = append(sheets.rows, make([]any, len(row.Array())))
		}
		for j, cell := range row.Array() {
			if input == "USER_ENTERED" && strings.HasPrefix(cell.Str, "=") {
				sheets.rows[rowIndex+i][j] = "the result of a formula"
			} else if cell.Type != gjson.Null {
				sheets.rows[rowIndex+i][j] = cell.Value()
			}
		}
	}
	if body = fmt.Sprintf(`{"updatedRows": %d}`, len(rows)); isAppend {
		body = `{"updates": ` + body + `}`
	}
	return http.StatusOK, body
}

func (sheets *fakeSheets) connectApp(c *company, spreadsheet string) apiResponse {
	key := pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(sheets.serviceAccountKey)})
	file := fmt.Sprintf(`{"type": "service_account", "client_email": "sheets@example.com", "private_key": %q}`, key)
	return c.connectApp(`{"galleryKey": "sheets", "name": "sheets", "credentialValues": {"oauth.key": %q},
		"configValues": {"spreadsheets": [%q], "baseUrl": %q, "oauth": {"tokenUrl": %q}}}`, file, spreadsheet, sheets.URL, sheets.URL+"/token")
}

func TestSheetsWritesValuesWithoutFormulaEvaluation(t *testing.T) {
	c := newCompany(t)
	googleServer, caller := newFakeSheets(t), c.createAgent()
	connectResponse := googleServer.connectApp(c, "https://docs.google.com/spreadsheets/d/budget/edit#gid=0").requireStatus(http.StatusCreated).
		requireField("actions.readOnly.#.toolName", `["read"]`).requireField("actions.canMakeChanges.#.toolName", `["append","update"]`)
	c.finishApp(connectResponse, `{"askFirstCatalogEntryIds": []}`).requireOK()
	callTool := func(tool, arguments string) apiResponse {
		return caller.waitForResult(caller.invoke("sheets."+tool, arguments).requireAccepted("allow"))
	}

	callTool("append", `{"range": "'Q1/Q2 costs'", "values": [["=1+1", 12.5], ["007", true]]}`).requireField("result.updates.updatedRows", "2")
	callTool("update", `{"spreadsheetId": "budget", "range": "'Q1/Q2 costs'!A3:B3", "values": [[null, "=A1"]]}`).requireField("result.updatedRows", "1")
	callTool("read", `{"range": "'Q1/Q2 costs'"}`).requireField("result.values", `[["Item","Cost"],["=1+1",12.5],["007","=A1"]]`)
	assert.Contains(t, callTool("read", `{"range": "Nowhere"}`).requireString("error.message"), "Unable to parse range")

	requestCount := len(googleServer.listRequests())
	caller.invoke("sheets.read", `{"spreadsheetId": "salaries", "range": "A1"}`).requireField("reason_code", "deny_egress").requireAccepted("deny")
	for _, arguments := range []string{
		`{"spreadsheetId": "budget/../salaries", "range": "A1", "values": [[1]]}`, `{"range": "../../salaries/values/A1", "values": [[1]]}`,
		`{"range": "A1", "values": [[4611686018427387907]]}`, `{"range": "A1", "values": [[{"formulaValue": "=1"}]]}`,
		`{"range": "A1", "values": [[1]], "valueInputOption": "USER_ENTERED"}`, `{"range": "A1"}`,
	} {
		caller.invoke("sheets.update", arguments).requireStatus(http.StatusBadRequest)
	}
	assert.Len(t, googleServer.listRequests(), requestCount)
}

func TestSheetsConnectRejectsUnsharedSpreadsheet(t *testing.T) {
	c := newCompany(t)
	rejection := newFakeSheets(t).connectApp(c, "private").requireStatus(http.StatusBadGateway)
	assert.Contains(t, rejection.requireString("error"), "The spreadsheet private cannot be opened")
	c.requireNoApps()
}

func TestSheetsUserGrantStartsOAuth(t *testing.T) {
	c := newCompany(t)
	googleServer := newFakeUpstream(t, nil)
	connectResponse := c.connectApp(`{"galleryKey": "sheets", "grantKind": "user", "oauthClient": {"clientId": "our-client", "clientSecret": "hunter2"}, "configValues": {
		"spreadsheets": "budget salaries", "baseUrl": %q, "oauth": {"authorizationUrl": %[1]q, "tokenUrl": %[1]q}}}`, googleServer.URL).requireStatus(http.StatusCreated).
		requireField("connection.credentialPolicy", "per_user").requireField("connection.config.spreadsheets.#", "2")
	for _, parameter := range []string{"client_id=our-client", "access_type=offline", "spreadsheets"} {
		assert.Contains(t, connectResponse.requireString("auth.startUrl"), parameter)
	}
	assert.NotContains(t, connectResponse.String(), "hunter2")
}
