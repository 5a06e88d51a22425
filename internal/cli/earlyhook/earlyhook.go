// Package earlyhook sends the request of `toolgate hook` from its init function, before the binary's other packages are initialized.
// Those take about 60 ms, which a coding agent would pay twice for each tool call.
//
// Go initializes packages in the order of their import paths, each as soon as its imports are initialized. Nearly every package depends on
// unicode, which sorts after this one. So this package must not import one that does, such as strings, bytes, fmt or net.
//
// It handles only a successful response from a loopback address. In every other case init returns, and package cli continues with GetAttempt.
package earlyhook

import (
	"io"
	"os"
	"strconv"
	"time"
)

// OutputHeader is set in a response whose body is the hook's output.
const OutputHeader = "Toolgate-Hook-Output"

// Attempt is the state of a hook command when init returned.
type Attempt struct {
	Options
	Event    []byte    // the standard input
	Deadline time.Time // for the hook's output
	Response []byte    // the raw HTTP response, if init received one
	Err      error     // of the options, the standard input or the request
}

var attempt *Attempt

func init() {
	if len(os.Args) < 3 || os.Args[1] != "hook" || !hasPrefix(os.Args[2], "--") || os.Args[2] == "--help" {
		return
	}
	a := GetAttempt(os.Args[2:])
	port, isLoopback := parseLoopbackPort(a.URL)
	if a.Err != nil || !isLoopback {
		return
	}
	a.Response, a.Err = exchange(port, a.formatRequest(), a.Deadline)
	if output, isOutput := findOutput(string(a.Response)); a.Err == nil && isOutput {
		if _, a.Err = os.Stdout.WriteString(output); a.Err == nil {
			os.Exit(0)
		}
	}
}

// GetAttempt returns the attempt of init. If there was none, it parses args, starts the watchdog and reads the standard input.
func GetAttempt(args []string) *Attempt {
	if attempt == nil {
		attempt = &Attempt{}
		if attempt.Options, attempt.Err = ParseOptions(args); attempt.Err == nil {
			attempt.Deadline = time.Now().Add(attempt.Timeout - attempt.getMargin())
			startWatchdog(attempt.Timeout - attempt.getMargin()/2)
			attempt.Event, attempt.Err = io.ReadAll(os.Stdin)
		}
		if attempt.Err == nil {
			attempt.Key, attempt.Err = LoadKey(attempt.KeyFile)
		}
	}
	return attempt
}

// formatRequest uses HTTP/1.0, so the response is not chunked and ends when the server closes the connection.
func (a *Attempt) formatRequest() []byte {
	head := "POST " + a.FormatPath() + " HTTP/1.0\r\nHost: " + a.URL[len(httpPrefix):] + "\r\nAuthorization: Bearer " + a.Key +
		"\r\nContent-Type: application/json\r\nContent-Length: " + strconv.Itoa(len(a.Event)) + "\r\n\r\n"
	return append([]byte(head), a.Event...)
}

// findOutput returns the body of response, if it is complete and has the status 200 and OutputHeader.
func findOutput(response string) (output string, isOutput bool) {
	head, body, _ := cutString(response, "\r\n\r\n")
	hasHeader := func(name, value string) bool {
		_, _, found := cutString(head+"\r\n", "\r\n"+name+": "+value+"\r\n")
		return found
	}
	_, status, _ := cutString(head, " ")
	return body, hasPrefix(status, "200 ") && hasHeader(OutputHeader, "1") && hasHeader("Content-Length", strconv.Itoa(len(body)))
}

func hasPrefix(text, prefix string) bool {
	return len(text) >= len(prefix) && text[:len(prefix)] == prefix
}

// cutString is strings.Cut.
func cutString(text, separator string) (before, after string, found bool) {
	for index := range len(text) {
		if hasPrefix(text[index:], separator) {
			return text[:index], text[index+len(separator):], true
		}
	}
	return text, "", false
}
