package main

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strings"
	"time"
)

const manifestPolicyCount = 1000

// benchmarkCLI measures CLI commands from process start to exit.
func benchmarkCLI(b *bench) {
	s := b.startServer()
	s.connectEcho("echo", "")
	newCommandStep := func(stdin, expectedOutput string, args ...string) func() {
		return func() {
			cmd := exec.Command(b.binaryPath, args...)
			cmd.Env, cmd.Stdin = []string{"TOOLGATE_DATA=" + s.DataDir}, strings.NewReader(stdin)
			if output, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(output), expectedOutput) {
				panic(fmt.Sprintf("toolgate %v: %v: %.500s", args, err, output))
			}
		}
	}
	b.addRows(measureRepeated("toolgate --version", 20, newCommandStep("", "version", "--version")).withNote("target 200 ms"))
	b.addRows(measureRepeated("toolgate status", 20, newCommandStep("", "echo", "status")).withNote("target 200 ms"))

	baseManifest := s.admin.get(s.toolsPath + "/configuration").Get("yaml").String()
	newManifestStep := func(verb, text, expectedOutput string) func() {
		return newCommandStep(baseManifest+text, expectedOutput, verb, "--file", "-", "--prune")
	}
	steps := []struct {
		name string
		run  func()
	}{
		{"plan of %d new policies", newManifestStep("plan", formatPolicyManifest(0), fmt.Sprint("create ", manifestPolicyCount))},
		{"apply of %d new policies", newManifestStep("apply", formatPolicyManifest(0), fmt.Sprint("create ", manifestPolicyCount))},
		{"apply of %d unchanged policies", newManifestStep("apply", formatPolicyManifest(0), "No changes")},
		{"apply of %d changed policies", newManifestStep("apply", formatPolicyManifest(1), fmt.Sprint("update ", manifestPolicyCount))},
		{"prune of %d policies", newManifestStep("apply", "", fmt.Sprint("delete ", manifestPolicyCount))},
	}
	latencies := make([][]time.Duration, len(steps))
	for range 3 {
		for i, step := range steps {
			latencies[i] = append(latencies[i], measureDuration(step.run))
		}
	}
	for i, step := range steps {
		b.addRows(newLatencyRow(fmt.Sprintf(step.name, manifestPolicyCount), latencies[i]).withNote("target 2 s"))
	}
}

// formatPolicyManifest returns policies that each select a tool and test an argument, and a manifest test that the last policy decides.
func formatPolicyManifest(revision int) string {
	text := []byte("policies:\n")
	for i := range manifestPolicyCount {
		text = fmt.Appendf(text, `  - name: Rule %d
    description: Revision %d
    policyType: block
    selectors: {catalogEntry: echo.echo}
    conditions: {arguments: {fieldEquals: {message: text %[1]d}}}
`, i, revision)
	}
	return fmt.Sprintf("%stests:\n  - {tool: echo.echo, arguments: {message: text %d}, expect: deny, policy: Rule %[2]d}\n", text, manifestPolicyCount-1)
}

// benchmarkOpenAPI times apps/connect on a link to a document of 1,000 operations, up to the stored catalog.
func benchmarkOpenAPI(b *bench) {
	s := b.startServer()
	for _, variant := range []struct {
		name           string
		referenceCount int
	}{{"plain schemas", 0}, {"1,000 mutually referencing schemas", 4}} {
		document := formatOpenAPIDocument(1000, variant.referenceCount)
		httpServer := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, document) }))
		b.addCleanup(httpServer.Close)
		b.addRows(measureRepeated("import 1,000 OpenAPI operations, "+variant.name, 3, func() {
			requireField(s.admin.post(s.toolsPath+"/apps/connect", `{"link": %q}`, httpServer.URL+"/openapi.yaml"), "catalog.#", "1000")
		}).withNote("target 5 s; %d KiB of YAML", len(document)>>10))
	}
}

// formatOpenAPIDocument returns a document in which each operation's body has 12 fields and referenceCount references to other schemas.
func formatOpenAPIDocument(operations, referenceCount int) string {
	var paths, schemas strings.Builder
	for i := range operations {
		fmt.Fprintf(&paths, `
  /things%[1]d/{id}:
    put:
      operationId: replaceThing%[1]d
      summary: Replaces a thing of kind %[1]d.
      parameters:
        - {name: id, in: path, required: true, schema: {type: string}}
        - {name: dryRun, in: query, schema: {type: boolean}}
      requestBody: {content: {application/json: {schema: {$ref: '#/components/schemas/Thing%[1]d'}}}}
      responses: {'200': {description: The thing.}}`, i)
		fmt.Fprintf(&schemas, "\n    Thing%d:\n      type: object\n      required: [field0]\n      properties:", i)
		for field := range 12 {
			fmt.Fprintf(&schemas, "\n        field%d: {type: string, maxLength: 200, nullable: true, description: Field %[1]d of thing %d.}", field, i)
		}
		for link := range referenceCount {
			fmt.Fprintf(&schemas, "\n        link%d: {$ref: '#/components/schemas/Thing%d'}", link, (i*referenceCount+link+1)%operations)
		}
	}
	return "openapi: 3.0.3\ninfo: {title: Things, version: '1'}\npaths:" + paths.String() + "\ncomponents:\n  schemas:" + schemas.String() + "\n"
}
