package e2e

import (
	"fmt"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"strings"
	"sync"
)

// successfulRequests is the set of "METHOD path" strings of the requests that succeeded.
var successfulRequests sync.Map

func recordResponse(method, address string, status int) {
	parsed, err := url.Parse(address)
	// Status 405 is the specified response to a GET on an MCP endpoint, so it counts as a success.
	if err == nil && (status < http.StatusBadRequest || status == http.StatusMethodNotAllowed && strings.Contains(parsed.Path, "/mcp")) {
		successfulRequests.Store(method+" "+parsed.Path, true)
	}
}

// checkRouteCoverage returns an error if a route in testdata/routes.txt had no successful request.
func checkRouteCoverage() error {
	requiredRoutes, err := os.ReadFile("testdata/routes.txt")
	if err != nil {
		return err
	}
	var used, unused strings.Builder
	for request := range successfulRequests.Range {
		fmt.Fprintln(&used, request)
	}
	for line := range strings.Lines(string(requiredRoutes)) {
		fields := strings.Fields(line)
		if fields[0] == "#" {
			continue
		}
		pattern := regexp.MustCompile(`\{\w+\}`).ReplaceAllString(fields[0]+" "+fields[1], `[^/\n]+`)
		if !regexp.MustCompile("(?m)^" + pattern + "$").MatchString(used.String()) {
			unused.WriteString(line)
		}
	}
	if unused.Len() > 0 {
		return fmt.Errorf("no test used these routes successfully:\n%s", &unused)
	}
	return nil
}
