package sheets

import (
	"encoding/json/jsontext"
	"encoding/json/v2"

	"toolgate/connectors"
)

// The definitions are the same for every connection. Changing their text changes
// their hashes, which quarantines the tools of every existing connection.

const rangeProperties = `
      "spreadsheetId": {"type": "string", "description": "The spreadsheet's ID or URL. It can be left out if the connection allows only one."},
      "range": {"type": "string", "description": "A1 notation, such as Sheet1!A1:C10, or a sheet's name."}`

const writeSchema = `{
    "type": "object",
    "properties": {` + rangeProperties + `,
      "values": {
        "type": "array", "minItems": 1,
        "items": {"type": "array", "items": {"type": ["string", "number", "boolean", "null"]}},
        "description": "Rows of cells. A string is stored as text, never as a formula. Null leaves a cell as it is, and an empty string clears it."
      }
    },
    "required": ["range", "values"],
    "additionalProperties": false
  }`

const readTool = `{
  "name": "read",
  "title": "Read cells",
  "description": "Returns a range of a spreadsheet as {range, values}, row by row. Empty rows and cells at the end are left out.",
  "inputSchema": {
    "type": "object",
    "properties": {` + rangeProperties + `,
      "unformatted": {"type": "boolean", "description": "Return numbers as numbers, instead of as the sheet shows them."}
    },
    "required": ["range"],
    "additionalProperties": false
  },
  "annotations": {"readOnlyHint": true}
}`

const appendTool = `{
  "name": "append",
  "title": "Append rows",
  "description": "Inserts rows after the last row of the table that the range is in.",
  "inputSchema": ` + writeSchema + `,
  "annotations": {"readOnlyHint": false, "destructiveHint": false, "idempotentHint": false}
}`

const updateTool = `{
  "name": "update",
  "title": "Update cells",
  "description": "Overwrites cells, starting at the range's first.",
  "inputSchema": ` + writeSchema + `,
  "annotations": {"readOnlyHint": false, "destructiveHint": false, "idempotentHint": true}
}`

// FormatListing implements connectors.ListingFormatter. Only append never overwrites a cell.
func (u *upstream) FormatListing(definition jsontext.Value) jsontext.Value {
	var tool struct {
		Name string `json:"name"`
	}
	if json.Unmarshal(definition, &tool) == nil && tool.Name == "append" {
		return definition
	}
	return connectors.OmitNonDestructiveHint(definition)
}
