package earlyhook

import (
	"cmp"
	"errors"
	"os"
	"strconv"
	"time"
)

const (
	defaultURL        = "http://127.0.0.1:8787"
	minTimeoutSeconds = 3
	maxTimeoutSeconds = 3600
	maxMargin         = 5 * time.Second
)

// Options are the flags of the hook command, with their defaults applied.
type Options struct {
	Client, URL, Key, KeyFile string
	project, gateway          string
	Timeout                   time.Duration // after which the client runs the tool without the hook's output
}

// ParseOptions parses the arguments that follow "hook". It does not set Key.
func ParseOptions(args []string) (o Options, err error) {
	var timeout string
	flags := map[string]*string{"--client": &o.Client, "--url": &o.URL, "--key-file": &o.KeyFile, "--project": &o.project, "--gateway": &o.gateway, "--timeout": &timeout}
	for ; len(args) > 0; args = args[1:] {
		name, value, hasValue := cutString(args[0], "=")
		switch {
		case flags[name] == nil:
			return o, errors.New("unknown argument " + strconv.Quote(name) + "; see 'toolgate hook --help'")
		case !hasValue && len(args) == 1:
			return o, errors.New(name + " needs a value")
		case !hasValue:
			value, args = args[1], args[1:]
		}
		*flags[name] = value
	}

	defaultTimeout, projectVariable := "600", ""
	switch o.Client {
	case "claude-code", "claude":
		projectVariable = "CLAUDE_PROJECT_DIR"
	case "codex":
	case "gemini-cli", "gemini":
		defaultTimeout, projectVariable = "60", "GEMINI_PROJECT_DIR"
	case "cursor":
		defaultTimeout, projectVariable = "30", "CURSOR_PROJECT_DIR"
	default:
		return o, errors.New("--client must be claude-code, codex, gemini-cli or cursor")
	}
	seconds, err := strconv.Atoi(cmp.Or(timeout, defaultTimeout))
	if err != nil || seconds < minTimeoutSeconds || seconds > maxTimeoutSeconds {
		return o, errors.New("--timeout must be a number of seconds from " + strconv.Itoa(minTimeoutSeconds) + " to " + strconv.Itoa(maxTimeoutSeconds))
	}
	o.Timeout = time.Duration(seconds) * time.Second
	o.project = cmp.Or(o.project, os.Getenv("TOOLGATE_PROJECT_DIR"), os.Getenv(projectVariable))
	if o.URL = cmp.Or(o.URL, os.Getenv("TOOLGATE_URL"), defaultURL); o.URL[len(o.URL)-1] == '/' {
		o.URL = o.URL[:len(o.URL)-1]
	}
	return o, nil
}

// LoadKey returns the content of keyFile, or TOOLGATE_KEY if keyFile is empty. It removes all but printable ASCII, such as a final newline.
func LoadKey(keyFile string) (_ string, err error) {
	content := []byte(os.Getenv("TOOLGATE_KEY"))
	if keyFile != "" {
		if content, err = os.ReadFile(keyFile); err != nil {
			return "", err
		}
	}
	var key []byte
	for _, character := range content {
		if character > ' ' && character <= '~' {
			key = append(key, character)
		}
	}
	if len(key) == 0 {
		return "", errors.New("no key found; put an agent key or a run token in --key-file or TOOLGATE_KEY")
	}
	return string(key), nil
}

// getMargin returns the time between the end of the approval wait and the hook's deadline, and between that and the client's.
func (o Options) getMargin() time.Duration { return min(o.Timeout/4, maxMargin) }

// FormatPath returns the path and the query of the request.
func (o Options) FormatPath() string {
	waitSeconds := int((o.Timeout - 2*o.getMargin()) / time.Second)
	return "/hooks/v1/client-events?client=" + o.Client + "&wait=" + strconv.Itoa(waitSeconds) +
		"&project=" + escapeQuery(o.project) + "&home=" + escapeQuery(os.Getenv("HOME")) + "&gateway=" + escapeQuery(o.gateway)
}

// escapeQuery percent-encodes every byte of value.
func escapeQuery(value string) string {
	const digits = "0123456789ABCDEF"
	var escaped []byte
	for _, character := range []byte(value) {
		escaped = append(escaped, '%', digits[character>>4], digits[character&0xf])
	}
	return string(escaped)
}
