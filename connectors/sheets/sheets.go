// Package sheets is the connector for Google Sheets. It reads, appends and updates values in the spreadsheets that a connection allows.
package sheets

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"toolgate/connectors"
	"toolgate/connectors/httpapi"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
)

// maxCheckedSpreadsheets bounds the spreadsheets that a health check reads, because Google's quota is 60 reads per user per minute.
const maxCheckedSpreadsheets = 10

// NewKind returns the google_sheets connector.
func NewKind(client *egress.Client, instanceLimits limits.Limits) connectors.Kind {
	return connectors.Kind{
		Transport:       "google_sheets",
		ApplicationType: "google_sheets",
		ProviderType:    "google_sheets",
		Open: func(connection connectors.Connection) (connectors.Upstream, error) {
			u, err := parseConfig(connection.Config)
			if err != nil {
				return nil, err
			}
			u.sender, err = httpapi.NewSender(client, instanceLimits, connection, "")
			return u, err
		},
	}
}

type config struct {
	connectors.Settings
	Spreadsheets []string `json:"spreadsheets" validate:"required,min=1,max=1000"`
	BaseURL      string   `json:"baseUrl"`
}

type upstream struct {
	config
	sender *httpapi.Sender
}

func parseConfig(raw jsontext.Value) (u *upstream, err error) {
	u = &upstream{config: config{BaseURL: "https://sheets.googleapis.com"}}
	if err := jsonapi.Decode(jsonapi.CoalesceObject(raw), &u.config); err != nil {
		return nil, err
	}
	if u.BaseURL, err = httpapi.NormalizePrefix(u.BaseURL); err != nil {
		return nil, apierror.InvalidField("baseUrl", err.Error())
	}
	for i, input := range u.Spreadsheets {
		if u.Spreadsheets[i] = parseSpreadsheetID(input); u.Spreadsheets[i] == "" {
			return nil, apierror.InvalidField(fmt.Sprintf("spreadsheets.%d", i), "must be a spreadsheet's ID or URL")
		}
	}
	slices.Sort(u.Spreadsheets)
	u.Spreadsheets = slices.Compact(u.Spreadsheets)
	return u, nil
}

func (u *upstream) GetDestination() string {
	return u.BaseURL + " " + strings.Join(u.Spreadsheets, " ")
}

// ListTools also reads the spreadsheets, to detect one that is not shared with the account.
func (u *upstream) ListTools(ctx context.Context, credential connectors.Credential) ([]jsontext.Value, error) {
	for _, id := range u.Spreadsheets[:min(len(u.Spreadsheets), maxCheckedSpreadsheets)] {
		req := httpapi.Request{Method: http.MethodGet, URL: u.BaseURL + "/v4/spreadsheets/" + id + "?fields=spreadsheetId"}
		if _, err := u.sendRequest(ctx, connectors.Call{Credential: credential}, req); err != nil {
			if failure, ok := errors.AsType[*connectors.Failure](err); ok {
				failure.Message = "The spreadsheet " + id + " cannot be opened. " + failure.Message
			}
			return nil, err
		}
	}
	return []jsontext.Value{jsontext.Value(readTool), jsontext.Value(appendTool), jsontext.Value(updateTool)}, nil
}

func (u *upstream) NormalizeArguments(_ string, raw jsontext.Value) (jsontext.Value, error) {
	args, err := u.parseArguments(raw)
	if err != nil {
		return nil, err
	}
	return jsonapi.Marshal(args)
}

func (u *upstream) CheckDestination(raw jsontext.Value) error {
	var args arguments
	if jsonapi.Unmarshal(raw, &args) != nil || !slices.Contains(u.Spreadsheets, args.SpreadsheetID) {
		return &connectors.Failure{Effect: connectors.EffectNone, Code: connectors.CodeEgressDenied, Message: "The spreadsheet is not in the connection's spreadsheets list"}
	}
	return nil
}

// Call repeats all validation, because the connection may have changed since admission.
func (u *upstream) Call(ctx context.Context, call connectors.Call) (jsontext.Value, error) {
	if err := u.CheckDestination(call.Arguments); err != nil {
		return nil, err
	}
	args, err := u.parseArguments(call.Arguments)
	if err != nil {
		return nil, httpapi.ToUnsentFailure(err)
	}
	return u.sendRequest(ctx, call, args.buildRequest(call.Tool, u.BaseURL))
}

// sendRequest returns the body of Google's response. On failure, it appends Google's error message to Failure.Message.
func (u *upstream) sendRequest(ctx context.Context, call connectors.Call, req httpapi.Request) (jsontext.Value, error) {
	resultJSON, err := u.sender.Send(ctx, call, req)
	if failure, ok := errors.AsType[*connectors.Failure](err); ok {
		var details struct {
			Body struct {
				Error struct {
					Message string `json:"message"`
				} `json:"error"`
			} `json:"body"`
		}
		if json.Unmarshal(failure.Details, &details) == nil && details.Body.Error.Message != "" {
			failure.Message += ": " + details.Body.Error.Message
		}
	}
	if err != nil {
		return nil, err
	}
	var result struct {
		Body jsontext.Value `json:"body"`
	}
	err = json.Unmarshal(resultJSON, &result)
	return result.Body, err
}

// maxDigits is the number of integer digits that a cell, which stores a float64, always represents exactly.
const maxDigits = 15

var spreadsheetPattern = regexp.MustCompile(`^(?:([\w-]{1,200})|https://docs\.google\.com/spreadsheets(?:/u/\d+)?/d/([\w-]{2,200})(?:[/?#].*)?)$`)

// parseSpreadsheetID extracts the ID from a spreadsheet ID or URL. It returns "" if input is neither.
func parseSpreadsheetID(input string) string {
	if parts := spreadsheetPattern.FindStringSubmatch(strings.TrimSpace(input)); parts != nil {
		return parts[1] + parts[2]
	}
	return ""
}

type arguments struct {
	SpreadsheetID string             `json:"spreadsheetId"`
	Range         string             `json:"range"`
	Values        [][]jsontext.Value `json:"values,omitzero"`
	Unformatted   bool               `json:"unformatted,omitzero"`
}

// parseArguments returns the normalized arguments, or an *apierror.Error.
func (u *upstream) parseArguments(raw jsontext.Value) (args arguments, err error) {
	if err := jsonapi.Unmarshal(raw, &args); err != nil {
		return args, httpapi.NewArgumentError("%s", err)
	}
	if args.SpreadsheetID == "" && len(u.Spreadsheets) == 1 {
		args.SpreadsheetID = u.Spreadsheets[0]
	}
	if args.SpreadsheetID = parseSpreadsheetID(args.SpreadsheetID); args.SpreadsheetID == "" {
		return args, httpapi.NewArgumentError("spreadsheetId must be a spreadsheet's ID or URL. The connection allows %.1000s", strings.Join(u.Spreadsheets, ", "))
	}
	if strings.TrimSpace(args.Range) == "" {
		return args, httpapi.NewArgumentError("range is required")
	}
	if err := httpapi.CheckEscapedPath(httpapi.EscapeComponent(args.Range)); err != nil {
		return args, httpapi.NewArgumentError("range %s", err)
	}
	for i, row := range args.Values {
		for j, cell := range row {
			if digits := strings.TrimPrefix(string(cell), "-"); cell.Kind() == '0' && len(digits) > maxDigits && !strings.ContainsAny(digits, ".eE") {
				return args, httpapi.NewArgumentError("values.%d.%d has more than %d digits, which a cell would round: pass it as a string", i, j, maxDigits)
			}
		}
	}
	return args, nil
}

// buildRequest uses valueInputOption=RAW for writes, so that Google stores strings literally and evaluates no formulas.
func (a arguments) buildRequest(tool, baseURL string) httpapi.Request {
	target := baseURL + "/v4/spreadsheets/" + a.SpreadsheetID + "/values/" + httpapi.EscapeComponent(a.Range)
	req := httpapi.Request{ContentType: "application/json", Body: jsonapi.MustMarshal(struct {
		MajorDimension string             `json:"majorDimension"`
		Values         [][]jsontext.Value `json:"values"`
	}{"ROWS", a.Values})}
	switch {
	case tool == "append":
		req.Method, req.URL = http.MethodPost, target+":append?valueInputOption=RAW&insertDataOption=INSERT_ROWS"
	case tool == "update":
		req.Method, req.URL = http.MethodPut, target+"?valueInputOption=RAW"
	case a.Unformatted:
		req = httpapi.Request{Method: http.MethodGet, URL: target + "?valueRenderOption=UNFORMATTED_VALUE"}
	default:
		req = httpapi.Request{Method: http.MethodGet, URL: target}
	}
	return req
}
