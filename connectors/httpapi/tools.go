package httpapi

// The definitions are the same for every connection. Changing their text changes
// their hashes, which quarantines the tools of every existing connection.

const readTool = `{
  "name": "read",
  "title": "Read from the API",
  "description": "Sends a GET or HEAD request to this API and returns {status, headers, body}. The URL must be one that the connection allows. The credential is added for you.",
  "inputSchema": {
    "type": "object",
    "properties": {
      "method": {"type": "string", "enum": ["GET", "HEAD"]},
      "url": {"type": "string", "description": "The full URL, with any query."},
      "headers": {"type": "object", "additionalProperties": {"type": "string"}, "description": "Extra request headers. Credential headers are refused."}
    },
    "required": ["method", "url"],
    "additionalProperties": false
  },
  "annotations": {"readOnlyHint": true, "openWorldHint": true}
}`

const writeTool = `{
  "name": "write",
  "title": "Write to the API",
  "description": "Sends a request that may change something to this API and returns {status, headers, body}. The URL must be one that the connection allows. The credential is added for you.",
  "inputSchema": {
    "type": "object",
    "properties": {
      "method": {"type": "string", "enum": ["POST", "PUT", "PATCH", "DELETE", "OPTIONS"]},
      "url": {"type": "string", "description": "The full URL, with any query."},
      "headers": {"type": "object", "additionalProperties": {"type": "string"}, "description": "Extra request headers. Credential headers are refused."},
      "body": {"description": "A string is sent as it is. Anything else is sent as JSON, or as a form if Content-Type is application/x-www-form-urlencoded."}
    },
    "required": ["method", "url"],
    "additionalProperties": false
  },
  "annotations": {"readOnlyHint": false, "destructiveHint": false, "idempotentHint": false, "openWorldHint": true}
}`

// methodsByTool lists the HTTP methods of each tool. TRACE would echo the credential, and CONNECT would open a tunnel.
var methodsByTool = map[string][]string{
	"read":  {"GET", "HEAD"},
	"write": {"POST", "PUT", "PATCH", "DELETE", "OPTIONS"},
}
