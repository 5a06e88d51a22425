package mcpconfig

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"strings"

	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
)

func (c Credential) isSetting() bool {
	group, name, _ := strings.Cut(c.Key, ".")
	return (group == "env" || group == "headers") && redact.IsPublicSetting(name, c.Value)
}

// SplitValues returns the server's credentialValues and configValues for apps/connect. A non-secret setting, such as PORT=80,
// is returned in config, like the tool filter, because the value of a credential is scrubbed from every result.
func (s Server) SplitValues() (credentials map[string]string, config map[string]jsontext.Value) {
	credentials, config = map[string]string{}, map[string]jsontext.Value{}
	_ = json.Unmarshal(jsonapi.MustMarshal(s.ToolFilter), &config) // an object
	settings := map[string]string{}
	for _, c := range s.Credentials {
		if c.isSetting() {
			settings[c.GetLabel()] = c.Value
		} else {
			credentials[c.Key] = c.Value
		}
	}
	switch {
	case len(settings) == 0:
	case s.Transport == TransportLocal:
		config["env"] = jsonapi.MustMarshal(settings)
	default:
		config["headerPolicy"] = jsonapi.MustMarshal(map[string]map[string]string{"staticHeaders": settings})
	}
	return credentials, config
}
