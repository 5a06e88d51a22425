package connectors

import "encoding/json/jsontext"

const (
	// ClientTransport is the transport of the kind with RunsInClient.
	ClientTransport = "coding_agent"
	// ClientConnectionKey is the key of the connection that `toolgate hook` submits calls to.
	ClientConnectionKey = "coding-agent"
	// CodeClientTool denies a call of such a tool through any other entry point.
	CodeClientTool = "deny_client_tool"
)

// The tools of ClientTransport.
const (
	ClientShell     = "shell"
	ClientReadFile  = "read_file"
	ClientWriteFile = "write_file"
	ClientWebFetch  = "web_fetch"
	ClientWebSearch = "web_search"
	ClientMCP       = "mcp"
	ClientOther     = "other"
)

// ClientArguments are the arguments of the tools of ClientTransport. They are the same for every client.
type ClientArguments struct {
	Command *string  `json:"command,omitzero"`
	Paths   []string `json:"paths,omitzero"`
	URLs    []string `json:"urls,omitzero"`
	Query   *string  `json:"query,omitzero"`
	Server  *string  `json:"server,omitzero"` // "" if the client does not report it

	Directory string         `json:"cwd"`
	Project   string         `json:"project"`
	Client    string         `json:"client"`
	Tool      string         `json:"tool"`
	Input     jsontext.Value `json:"input,omitzero"`
}
